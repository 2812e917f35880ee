"""Runs environment instances in worker processes, so that expensive steps run in parallel."""
