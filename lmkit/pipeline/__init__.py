"""`LoadedModel`, the one way to run a model, and search on top of it."""
