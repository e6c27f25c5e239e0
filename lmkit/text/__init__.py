"""Users' files, sentences and tokenizers."""
