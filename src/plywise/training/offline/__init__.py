"""Training on a fixed dataset: its storage, its runner, and evaluation without an environment."""
