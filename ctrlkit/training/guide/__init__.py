"""Training guides: one forward pass over some answers, then seconds of fitting for each dial."""
