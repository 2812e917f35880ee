"""Reads and writes the files of a run directory, and inspects the host system."""
