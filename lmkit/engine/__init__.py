"""Batches inputs and runs a model on them, for any number of callers."""
