"""The held-out loss that a pre-training run reaches, and the time that it takes on one core.

    python benchmarks/time_to_quality.py DATA SAVE_DIR PRETRAIN_OPTIONS...

A run is at its best only once its rate has decayed, so the time to a loss is found by trying runs
of several lengths. Whatever a run trained on, it is scored on the same examples of 128 tokens, and
an encoder with BERT's masks. Times are the CPU time of the whole process.
"""

import os
import sys
from dataclasses import replace

from common import LMKIT, timed

MASKS = {"mask_prob": 0.15, "leave_unmasked_prob": 0.1, "random_token_prob": 0.1}


def held_out_loss(data: str, run: str) -> float:
    from pathlib import Path

    import numpy as np

    import lmkit
    from lmkit.criteria.base import token_losses
    from lmkit.data.store import DataFolder

    loaded = lmkit.load(f"{run}/checkpoint_last")
    task = loaded.task
    masks = MASKS | {"sentence_task": "none"} if task.name == "masked-lm" else {}
    task.options = replace(task.options, tokens_per_sample=128, **masks)

    def read(model, states, batch):
        return token_losses(model, states, batch)[1].split(batch.target_counts.tolist())

    examples = task.examples(DataFolder(Path(data)).open("valid"))
    return np.concatenate(loaded.engine.outputs(examples, read)).mean()


if __name__ == "__main__":
    data, run, *options = sys.argv[1:]
    os.environ["OMP_NUM_THREADS"] = "1"
    timed(*LMKIT, "pretrain", data, "--save-dir", run, "--save-interval", 0, *options)
    seconds = os.times().children_user + os.times().children_system
    print(f"{run}: loss {held_out_loss(data, run):.3f} after {seconds / 60:.1f} minutes")
