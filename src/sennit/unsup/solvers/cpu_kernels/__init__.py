"""Numba kernels for the CPU. Nothing imports them, or Numba, until a solver needs one."""
