"""The pre-training objectives, one in each file."""
