"""Resolves and validates the options of a run."""
