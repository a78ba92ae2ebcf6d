"""Fitting a run to the machines: its memory, its share of a GPU and its fast paths."""
