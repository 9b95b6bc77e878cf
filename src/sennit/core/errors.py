"""Errors that callers may want to catch by type."""


class TieError(ValueError):
    """A tie between parameters cannot be kept."""
