"""Environments that a planner can step from any visited state."""
