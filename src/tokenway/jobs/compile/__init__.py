"""Compiling the kernels ahead of their first use."""
