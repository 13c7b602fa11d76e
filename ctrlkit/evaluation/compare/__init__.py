"""Finished evaluations side by side. Nothing here loads a model."""
