"""The training loop, its components and its state."""
