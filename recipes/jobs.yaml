# ctrlkit train --recipe recipes/jobs.yaml
# Guides for everyday jobs, from one pass. Needs plugins/ctrlkit-readability.
attributes: [plain_word_count, character_count, token_count, list_item_count, reading_grade]
output: runs/jobs
