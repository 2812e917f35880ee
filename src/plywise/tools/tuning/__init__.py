"""`plywise tune`: hyperparameter search."""
