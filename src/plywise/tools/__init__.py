"""Tools for runs and environments: validation, video, play, reports, tuning and serving."""
