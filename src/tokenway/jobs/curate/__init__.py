"""Views that leave out repeated rows, and rows that share text with held-out data."""
