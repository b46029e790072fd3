"""Quantised models: those that torchao made, and those that `quantize=` makes."""
