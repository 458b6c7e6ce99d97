"""The parts of `prepare`."""
