"""Evaluates a policy on complete, seeded episodes."""
