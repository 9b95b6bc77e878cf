"""Users' files in, rows or images out."""
