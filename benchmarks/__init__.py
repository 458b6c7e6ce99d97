"""Each benchmark times Tokenway beside its peers in one run, and prints Markdown tables."""
