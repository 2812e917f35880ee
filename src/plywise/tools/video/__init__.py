"""`plywise watch`: video recording of a policy and its search."""
