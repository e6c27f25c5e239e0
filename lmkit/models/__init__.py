"""The model families, their heads and sizes, and a model together with its tokenizer."""
