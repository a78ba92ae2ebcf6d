"""Runs' weights: checking them, starting from them, scoring, exporting and publishing them."""
