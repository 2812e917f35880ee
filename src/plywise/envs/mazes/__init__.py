"""Key-and-door mazes with image observations."""
