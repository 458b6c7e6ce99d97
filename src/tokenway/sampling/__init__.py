"""Logits to tokens. Needs only NumPy and Numba, and torch for tensors."""
