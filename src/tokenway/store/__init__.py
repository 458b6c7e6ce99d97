"""The memory-mapped store: its manifest, its columns, reading and writing."""
