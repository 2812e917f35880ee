"""Standalone estimators: dynamics models and mutual information."""
