"""Scoring given text with a model."""
