"""Exports policies to files that run without plywise."""
