"""Loads and saves models: lmkit's own folders, Hugging Face's and fairseq's."""
