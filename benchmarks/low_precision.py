"""How far bf16 and int8 are from fp32: python benchmarks/low_precision.py TEXT MODEL...

GPT predicts each next token of TEXT's paragraphs, BERT every seventh token, which is masked, and
BART each token of a paragraph's first half, given the paragraph.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import lmkit
from lmkit.data.examples import NO_TARGET, Example, Examples, joined
from lmkit.io.readers.lines import read_lines

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("models", nargs="+")
parser.add_argument("--device", default="cpu")
parser.add_argument("--precisions", nargs="+", default=["bf16", "int8"])
parser.add_argument("--paragraphs", type=int, default=16)
options = parser.parse_args()
texts = [line for line in read_lines(options.text) if len(line) > 500][: options.paragraphs]


def examples_of(model: lmkit.LoadedModel) -> Examples:
    bundle = model.bundle
    inputs = [joined(ids[:128]) for ids in bundle.tokenizer.encode(texts)]
    if not bundle.family.is_encoder:
        return model.task.scored(inputs, None if bundle.config.causal else [x[:64] for x in inputs])
    examples = []
    for sequence in (bundle.family.frame(bundle.tokenizer, [ids]) for ids in inputs):
        is_hidden = np.arange(len(sequence.ids)) % 7 == 3
        ids = np.where(is_hidden, bundle.tokenizer["mask"], sequence.ids)
        targets = np.where(is_hidden, sequence.ids, NO_TARGET)
        examples.append(Example([replace(sequence, ids=ids, targets=targets)]))
    return Examples.of(examples)


def tops_and_losses(name: str, precision: str) -> np.ndarray:
    model = lmkit.load(name, precision=precision, device=options.device)

    def read(own, states, batch):
        to_logits = model.engine.logits[0] if model.generates else own.logits
        logits = to_logits(states[batch.target_rows])
        losses = F.cross_entropy(logits, batch.targets, reduction="none")
        return torch.stack([logits.argmax(1), losses], 1).split(batch.target_counts.tolist())

    return np.concatenate(model.engine.outputs(examples_of(model), read)).T


for name in options.models:
    tops, losses = tops_and_losses(name, "fp32")
    print(f"{name}: perplexity {np.exp(losses.mean()):.3f} at {len(tops):,} positions")
    for precision in options.precisions:
        other_tops, other_losses = tops_and_losses(name, precision)
        print(
            f"  {precision}: perplexity {np.exp(other_losses.mean()):.3f}; "
            f"the top token differs at {(tops != other_tops).mean():.2%}",
            flush=True,
        )
