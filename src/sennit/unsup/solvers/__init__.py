"""Operators, penalties, the algorithms that solve them, and their Numba kernels."""
