"""The training time that Muon needs to reach the best AdamW run's validation loss.

    python benchmarks/muon.py DATA OUT [--adam RATE...] [--muon RATE...] [--updates ADAM MUON]

Muon's runs are shorter, since a run is at its best only once its rate has decayed. A finished run
in OUT is not made again.
"""

import argparse
import json
from pathlib import Path

from common import LMKIT, timed

MODEL = "--arch gpt-mini --tokens-per-sample 128 --batch-size 16 --save-interval 0"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path, help="a corpus with a validation split")
parser.add_argument("out", type=Path)
parser.add_argument("--adam", nargs="*", default=["5e-4", "1e-3", "2e-3"])
parser.add_argument("--muon", nargs="*", default=["1e-3", "2e-3"])
parser.add_argument("--updates", nargs=2, type=int, default=[400, 200])
options = parser.parse_args()

for optimizer, updates in zip(("adam", "muon"), options.updates, strict=True):
    for rate in getattr(options, optimizer):
        run = options.out / f"{optimizer}-{rate}-{updates}"
        chosen = ("--optimizer", optimizer, "--lr", rate, "--max-update", updates)
        timed(*LMKIT, "pretrain", options.data, *MODEL.split(), *chosen, "--save-dir", run)
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        print(f"{run.name}: loss {last['loss']:.3f} after {last['seconds']:.0f} s", flush=True)
