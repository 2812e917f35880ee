"""Errors, options, space codecs and the protocols that all other layers share."""
