"""Inference: search, its rules and its cache, and running a model over many inputs."""
