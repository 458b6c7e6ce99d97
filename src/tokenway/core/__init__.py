"""What every other package shares: ragged arrays, batches, errors and random numbers."""
