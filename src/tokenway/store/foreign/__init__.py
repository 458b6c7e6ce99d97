"""Data that other tools wrote, opened in place."""
