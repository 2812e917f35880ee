"""`plywise serve`: an HTTP inference server for a policy."""
