"""Model files, users' data and pictures."""
