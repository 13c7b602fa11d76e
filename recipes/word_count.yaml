# ctrlkit train --recipe recipes/word_count.yaml
# The default run: a guide for exact lengths, on a CPU.
attributes: [word_count]
