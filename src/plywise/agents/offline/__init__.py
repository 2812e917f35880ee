"""Offline algorithms, which learn from a fixed dataset: BC, IQL and TD3+BC."""
