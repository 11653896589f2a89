"""Training options and checkpoints."""
