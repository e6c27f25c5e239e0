"""Tokenizers, their training, and sentence splitting."""
