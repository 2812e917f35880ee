"""Network components that are independent of any algorithm."""
