"""The loss, in nats, of the best model that ignores context: python unigram_entropy.py DATA"""

import sys
from pathlib import Path

import numpy as np

from lmkit.data.store import DataFolder

data = DataFolder(Path(sys.argv[1]))
for split in data.splits:
    counts = np.bincount(data.open(split)["text"].values)
    shares = counts[counts > 0] / counts.sum()
    print(f"{split}: {-(shares * np.log(shares)).sum():.3f}")
