"""What runs the model. Each engine is an adapter round the rules in `decoding`."""
