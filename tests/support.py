"""Small inputs of our own, and ways to look at what lmkit wrote."""

import io
import json
import os
import random
import re
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from lmkit.data.examples import Batch
from lmkit.io.readers.corpus import read_corpus, sentences_in
from lmkit.runtime import devices

ROOT = Path(__file__).parent.parent
LMKIT = [sys.executable, "-m", "lmkit_cli"]
SMALL = ["--layers", "1", "--width", "32", "--heads", "2"]

ANIMALS = ["cat", "dog", "owl", "fox", "bee", "elk", "hen", "yak"]
ACTIONS = ["sees", "follows", "greets", "ignores", "draws", "feeds"]
PLACES = ["river", "market", "garden", "harbour", "meadow", "station"]
COLOURS = ["red", "green", "quiet", "small", "clever"]


def sentence(rng):
    subject, thing = rng.sample(ANIMALS, 2)
    place = f" near the {rng.choice(PLACES)}" * rng.randint(0, 1)
    return f"The {rng.choice(COLOURS)} {subject} {rng.choice(ACTIONS)} the {thing}{place}."


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [sentence(rng) for _ in range(count)]


def corpus_text(documents, seed=0):
    """A sentence a line, with blank lines between documents."""
    rng = random.Random(seed)
    texts = ["\n".join(sentence(rng) for _ in range(rng.randint(2, 14))) for _ in range(documents)]
    return "\n\n".join(texts) + "\n"


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def logged(run, split):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def weights_of(run, checkpoint="checkpoint_last"):
    return {k: v.clone() for k, v in load_file(Path(run, checkpoint, "model.safetensors")).items()}


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=tolerance)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def one_thread():
    """The environment for a subprocess that must round as the tests' own process does."""
    return os.environ | {"OMP_NUM_THREADS": "1"}


def set_cpu_traits(monkeypatch, **traits):
    monkeypatch.setitem(devices._TRAITS, "cpu", replace(devices._TRAITS["cpu"], **traits))


def assert_agree(ours, reference, inputs):
    torch.testing.assert_close(ours, reference, rtol=1e-4, atol=1e-4)
    direction = torch.randn_like(ours)
    grads = [torch.autograd.grad(output, inputs, direction) for output in (ours, reference)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def read_sentences(inputs):
    return sentences_in(read_corpus(inputs))


def keep_all_states(monkeypatch):
    """The last block then finishes every row, and not only those that are read."""
    of = Batch.of
    monkeypatch.setattr(Batch, "of", lambda examples, sparse=False: of(examples))


def run_card(folder):
    """What the code in a model card prints."""
    code = re.search(r"```python\n(.*?)```", (Path(folder) / "README.md").read_text(), re.S)[1]
    with chdir(folder), redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()
