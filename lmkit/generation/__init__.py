"""Beam search and sampling, logits processors, the KV cache and the scheduler."""
