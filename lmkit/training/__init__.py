"""The one training loop, with its optimiser, checkpoints and workers."""
