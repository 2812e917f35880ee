"""Checks and isolation around the calls to a host environment."""
