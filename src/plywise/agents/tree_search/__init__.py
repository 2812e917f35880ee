"""Agents that select actions by Monte Carlo tree search: MuZero and AlphaZero."""
