"""The model families, their heads and sizes, and model folders."""
