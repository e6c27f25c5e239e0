"""One file for each family: its parts, inputs, sizes, training and Hugging Face's names."""
