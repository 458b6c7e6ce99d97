"""The arithmetic that decides which rows go where. It knows sizes and seeds, and no view."""
