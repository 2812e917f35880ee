"""Two-player games written in Python, and their analysis."""
