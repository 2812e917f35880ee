"""Components that several agent families share."""
