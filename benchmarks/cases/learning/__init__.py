"""Cases that measure scores and sample efficiency."""
