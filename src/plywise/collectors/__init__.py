"""Collectors, which run an agent in an environment and return trajectories."""
