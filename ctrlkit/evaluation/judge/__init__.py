"""A language model's verdicts on which of two runs answered better."""
