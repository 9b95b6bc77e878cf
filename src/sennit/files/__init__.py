"""Model files, other libraries' checkpoints, and writing any file so that a crash leaves the old one whole."""
