"""Trained policies, loaded to select actions."""
