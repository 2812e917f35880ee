"""`plywise play`: a game against a policy in the terminal."""
