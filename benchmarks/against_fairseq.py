"""One epoch of Multi30k German to English, and `--help`, against fairseq.

    python benchmarks/against_fairseq.py FAIRSEQ_BIN MULTI30K [--pairs 10000] [--rounds 3]

FAIRSEQ_BIN is the bin/ of an environment that has fairseq. Both train a BART of 2+2 layers and
width 256 on the same tokens, in about as many updates, turn by turn. Each is timed by its own log.
"""

import argparse
import json
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

from common import LMKIT, timed

from lmkit.checkpoints.loading import load_tokenizer
from lmkit.io.readers.lines import read_lines

SHARED = "--max-epoch 1 --lr 1e-3 --warmup-updates 300 --clip-norm 1 --dropout 0.1"
OURS = "--arch bart-mini --layers 2 --max-tokens 1400 --device cpu"
THEIRS = """--arch bart_base --task translation --cpu --max-tokens 1500
    --encoder-layers 2 --encoder-embed-dim 256 --encoder-ffn-embed-dim 1024
    --decoder-layers 2 --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024
    --encoder-attention-heads 4 --decoder-attention-heads 4 --attention-dropout 0.1
    --share-all-embeddings --optimizer adam --adam-betas (0.9,0.98) --weight-decay 0.01
    --lr-scheduler polynomial_decay --total-num-update 3300
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1
    --no-save --disable-validation --valid-subset train --log-format json"""

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("fairseq", type=Path)
parser.add_argument("multi30k", type=Path)
parser.add_argument("--pairs", type=int, help="default: all")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()


def fairseq(command: str, *arguments: object) -> tuple[str, float]:
    """Its output, and the seconds that it took."""
    words, began = [options.fairseq / f"fairseq-{command}", *arguments], time.perf_counter()
    output = subprocess.check_output(list(map(str, words)), text=True)
    return output, time.perf_counter() - began


def epoch_ratio(folder: Path, run: Path) -> float:
    shared = ("--save-dir", run, *SHARED.split())
    timed(*LMKIT, "finetune", folder / "data", *shared, *OURS.split())
    own = json.loads(list(read_lines(run / "metrics.jsonl"))[-1])
    log, _ = fairseq("train", folder / "bin", *shared, *THEIRS.split())
    summary = [line for line in log.splitlines() if "train_ups" in line][-1]
    last = json.loads(summary.split("| ")[-1])
    updates = int(last["train_num_updates"])
    seconds = updates / float(last["train_ups"])
    print(
        f"lmkit {own['seconds']:.1f} s for {own['update']} updates, "
        f"fairseq {seconds:.1f} s for {updates}",
        flush=True,
    )
    return seconds / own["seconds"]


starts = [(timed(*LMKIT, "--help").seconds, fairseq("generate", "--help")[1]) for _ in range(5)]
ours, theirs = map(median, zip(*starts, strict=True))
print(f"--help: {theirs / ours:.1f} x; lmkit {ours:.2f} s, fairseq {theirs:.2f} s", flush=True)

with tempfile.TemporaryDirectory() as name:
    folder, texts = Path(name), {}
    for language in ("de", "en"):
        path = next(options.multi30k.glob(f"train.{language}*"))
        texts[language] = list(islice(read_lines(path), options.pairs))
        (folder / f"raw.{language}").write_text("".join(f"{x}\n" for x in texts[language]))
    files = ("-s", "de", "-t", "en", "--trainpref")
    data = ("--destdir", folder / "data", "--vocab-size", 6000)
    timed(*LMKIT, "preprocess", *files, folder / "raw", *data)
    tokenizer = load_tokenizer(str(folder / "data"))
    for language, lines in texts.items():
        pieces = (" ".join(tokenizer.pieces(ids)) + "\n" for ids in tokenizer.encode(lines))
        (folder / f"cut.{language}").write_text("".join(pieces))
    fairseq(
        "preprocess", *files, folder / "cut", "--joined-dictionary", "--destdir", folder / "bin"
    )

    ratios = [epoch_ratio(folder, folder / f"run{number}") for number in range(options.rounds)]
    print(f"an epoch: {median(ratios):.2f} x")
