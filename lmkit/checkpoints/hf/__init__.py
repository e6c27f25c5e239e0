"""Import from and export to Hugging Face's files, without transformers."""
