"""Operators whose work is not KilnRT's own: registered functions, collectives and Triton kernels."""
