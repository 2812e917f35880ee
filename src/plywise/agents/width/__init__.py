"""Agents that learn from width-based search: pi-IW and pi-HIW."""
