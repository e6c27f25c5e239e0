"""The fine-tuning tasks, one in each file."""
