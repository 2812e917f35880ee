"""`plywise check`: environment validation."""
