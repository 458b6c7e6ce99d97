"""Stores behind a URL, which are read through a cache on the node."""
