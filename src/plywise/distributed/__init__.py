"""Distributed training on an existing Ray cluster."""
