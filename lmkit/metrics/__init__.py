"""Evaluation metrics, on the papers' scale of 0 to 100."""
