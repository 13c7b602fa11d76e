# ctrlkit train --recipe recipes/counts.yaml
# Guides for sentences, characters, list items and tokens, from one pass.
attributes: [sentence_count, character_count, list_item_count, token_count]
output: runs/counts
