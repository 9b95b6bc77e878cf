"""Operators, penalties, the algorithms that solve them, and their Numba kernels."""

# Pickles from the first release name these two here.
from sennit.unsup.solvers.lassos import conv_lasso, lasso

__all__ = ["conv_lasso", "lasso"]
