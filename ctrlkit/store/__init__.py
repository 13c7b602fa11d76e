"""What goes to disk and to the Hub: checkpoints, their cards, and every output. No torch."""
