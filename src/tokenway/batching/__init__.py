"""Rows to batches: views (packs, windows, mixes, subsets), the order, the collator and the loader."""
