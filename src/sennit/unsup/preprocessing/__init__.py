"""Whitening, contrast and patches."""
