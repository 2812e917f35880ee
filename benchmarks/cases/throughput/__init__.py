"""Cases that measure speed, latency and memory use."""
