"""Sweeps, reruns and comparisons, which are made of runs."""
