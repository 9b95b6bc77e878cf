"""Autoencoders: their sparsifiers, their loss terms, and exchange with other libraries."""
