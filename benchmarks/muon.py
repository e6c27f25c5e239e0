"""Validation loss and training time of AdamW and Muon, on a `mini` model.

    python benchmarks/muon.py DATA OUT OPTIMIZER-RATE-UPDATES-WARMUP...

Such as adam-0.001-400-40. A run is at its best only once its rate has decayed, so the time to a
loss is found by trying shorter runs. A finished run in OUT is not made again.
"""

import json
import sys
from pathlib import Path

from common import LMKIT, timed

MODEL = "--arch gpt-mini --tokens-per-sample 128 --batch-size 16 --save-interval 0"
FLAGS = ("--optimizer", "--lr", "--max-update", "--warmup-updates")

data, out, *runs = sys.argv[1:]
for run in runs:
    chosen = [word for pair in zip(FLAGS, run.split("-"), strict=True) for word in pair]
    timed(*LMKIT, "pretrain", data, *MODEL.split(), *chosen, "--save-dir", Path(out, run))
    last = json.loads(Path(out, run, "metrics.jsonl").read_text().splitlines()[-1])
    print(f"{run}: loss {last['loss']:.3f} after {last['seconds']:.0f} s", flush=True)
