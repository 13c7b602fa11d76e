"""The paper's grid over epochs and learning rate."""
