"""Sweeps, and the comparison of runs."""
