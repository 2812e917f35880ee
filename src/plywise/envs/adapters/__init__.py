"""One adapter per environment library."""
