"""The tasks that need no training, one in each file."""
