"""How attention kernels are told where packed sequences lie."""

import numpy as np


def sequence_offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each sequence starts, and where the last one ends."""
    return np.concatenate([[0], lengths]).cumsum(dtype=np.int64)
