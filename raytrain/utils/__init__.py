"""Plumbing that knows nothing of runs."""
