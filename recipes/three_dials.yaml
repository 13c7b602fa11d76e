# ctrlkit train --recipe recipes/three_dials.yaml
# Guides for length, reading grade and sentiment, from one pass. Needs both plugins under plugins/.
attributes: [word_count, reading_grade, sentiment]
output: runs/three_dials
