"""Import of fairseq's checkpoints, dictionaries and data folders."""
