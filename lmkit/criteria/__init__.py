"""Losses. Each returns sums, and the counts that the training loop divides them by."""
