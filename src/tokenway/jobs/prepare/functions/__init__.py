"""The caller's `where` and `map`: loading them, sending them to workers, and noticing when they change."""
