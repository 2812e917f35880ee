"""Reinforcement-learning algorithms, grouped by family."""
