"""Conversations that keep their sampled ids: reading a sampled turn, and joining the next messages to it."""
