"""Sentence and word splitting, with no model."""
