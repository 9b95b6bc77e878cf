"""Removing noise from a picture and filling its holes, with atoms learned from the picture itself."""
