"""Weights to and from PyTorch's state dicts. Nothing here imports PyTorch."""
