"""The on-disk store, noise, examples and batches."""
