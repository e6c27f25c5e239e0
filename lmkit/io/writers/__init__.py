"""Writes results as they come."""
