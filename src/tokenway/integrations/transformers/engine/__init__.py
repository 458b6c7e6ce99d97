"""Running many prompts through a model, with no wasted work."""
