"""ctrlkit's own decode loop, on a transformers model."""
