"""Reads offline datasets in several formats, and validates and encodes their transitions."""
