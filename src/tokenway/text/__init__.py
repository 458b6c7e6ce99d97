"""Text to ids and back: the tokenizer, chat templates and loss masks."""
