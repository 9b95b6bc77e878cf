"""Convolution on the CPU, as machine code that LLVM writes for each shape and that XLA calls directly."""
