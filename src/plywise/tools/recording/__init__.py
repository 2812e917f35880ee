"""Records the episodes of a policy as an offline dataset."""
