"""Training on a CPU against transformers, in real tokens a second, on the same model and batches.

    python benchmarks/training.py [CASE...] [--glue FOLDER] [--updates 4]

Pre-training cases use random weights and random text, and need no network. lmkit is timed by its
own metrics.jsonl. transformers gets fused AdamW, clipping and the same dropout. The first update
is not counted. With --bf16, lmkit also runs in that precision, for a processor that has it.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from common import LMKIT, timed

# Options, and the size of the vocabulary. A case without one fine-tunes on the GLUE task it names.
CASES = {
    "bert-base": ("--arch bert-base --batch-size 16 --tokens-per-sample 128", 30522),
    "bert-mini": ("--arch bert-mini --batch-size 32 --tokens-per-sample 128", 30522),
    "bart-base": ("--arch bart-base --batch-size 4 --tokens-per-sample 512", 50265),
    "MRPC": ("--model google-bert/bert-base-uncased --batch-size 32", None),
    "RTE": ("--model google-bert/bert-base-uncased --batch-size 32", None),
}
CLASSES = {
    "masked-lm": "PreTraining",
    "denoising": "Seq2SeqLM",
    "classification": "SequenceClassification",
}


def random_corpus(folder: Path, vocabulary: int, tokens: int) -> Path:
    rng, words = random.Random(0), [f"w{number}" for number in range(vocabulary - 5)]
    (folder / "dict.txt").write_text("".join(f"{word} 1\n" for word in words))
    lines = [" ".join(rng.choices(words, k=rng.randint(5, 30))) for _ in range(tokens // 17)]
    (folder / "text").write_text("".join(f"{line}\n" for line in lines))
    options = (
        "--layout",
        "lines",
        "--tokenizer",
        folder / "dict.txt",
        "--destdir",
        folder / "data",
    )
    timed(*LMKIT, "preprocess", "--train", folder / "text", *options)
    return folder / "data"


def padded_inputs(batch, pad: int) -> dict:
    from torch.nn.utils.rnn import pad_sequence

    def padded(values, packed, filler):
        return pad_sequence(list(values.split(packed.lengths.tolist())), True, filler)

    tokens, read = batch.tokens, batch.source or batch.tokens
    inputs = {
        "input_ids": padded(read.ids, read, pad),
        "attention_mask": padded(torch.ones_like(read.ids), read, 0),
    }
    targets = torch.full_like(tokens.ids, -100).index_copy(0, batch.target_rows, batch.targets)
    inputs["labels"] = padded(targets, tokens, -100) if len(batch.targets) else batch.labels
    if batch.source:
        return inputs | {"decoder_input_ids": padded(tokens.ids, tokens, pad), "use_cache": False}
    inputs["token_type_ids"] = padded(tokens.segments, tokens, 0)
    return inputs | ({"next_sentence_label": batch.labels} if len(batch.targets) else {})


def logged_rate(run: Path) -> float:
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    return median(line["tokens_per_second"] for line in lines[1:])


class Peer:
    """transformers' model in the folder's `peer`, with batches of its `data` as in its `run`."""

    def __init__(self, folder: Path, size: int, updates: int, device: str, precision: str) -> None:
        import transformers

        from lmkit.checkpoints.loading import load_bundle
        from lmkit.data.sizes import order_of
        from lmkit.data.store import DataFolder
        from lmkit.runtime.devices import Placement
        from lmkit.tasks.base import task_of
        from lmkit.training.speed import FlopCounter

        task = task_of(load_bundle(str(folder / "run")))
        examples = task.examples(DataFolder(folder / "data").open("train"))
        order = order_of(examples.sizes, 1, 1)[: size * updates].reshape(updates, size)
        batches = [examples.batch(1, 1, indices) for indices in order]
        work = sum(map(FlopCounter(task.bundle.model).of, batches))
        self.operations_a_token = work / sum(batch.input_tokens for batch in batches)
        self.batches = [(padded_inputs(x, task.tokenizer["pad"]), x.input_tokens) for x in batches]
        auto = getattr(transformers, f"AutoModelFor{CLASSES[task.name]}")
        del task, examples

        # Not `place`, which also tunes the allocator and attention for lmkit.
        self.placement = Placement(torch.device(device), precision)
        self.model = auto.from_pretrained(folder / "peer").to(device).train()
        self._optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def rate(self) -> float:
        return median([tokens / self._seconds_of(inputs) for inputs, tokens in self.batches][1:])

    def _seconds_of(self, inputs: dict) -> float:
        began, device = time.perf_counter(), self.placement.device
        inputs = {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}
        with self.placement.autocast():
            loss = self.model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - began


def run_peer(folder: Path, size: int, updates: int) -> None:
    """Prints tokens a second, and the seconds that a token needs at the peak."""
    from lmkit.runtime.devices import peak_rate

    rate = (peer := Peer(folder, size, updates, "cpu", "fp32")).rate()
    # Several tries, so that one slow moment of the machine cannot lower it.
    print(rate, peer.operations_a_token / max(peak_rate(peer.placement, 2048) for _ in range(4)))


def compare(
    name: str, options: str, vocabulary: int | None, updates: int, glue: Path, also_bf16: bool
) -> None:
    words = options.split()
    size = int(words[words.index("--batch-size") + 1])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if vocabulary:
            command = ("pretrain", random_corpus(folder, vocabulary, 600 * size * updates))
        else:
            files = (
                "--dataset",
                name,
                "--train",
                glue / name / "train.tsv",
                "--tokenizer",
                words[1],
            )
            timed(*LMKIT, "preprocess", *files, "--destdir", folder / "data")
            command = ("finetune", folder / "data")
        run = (*LMKIT, *command, *words, "--max-update", updates, "--log-interval", 1)
        run += ("--device", "cpu", *("--dropout-until", 1) * ("bart" in options))
        ours, rate = timed(*run, "--save-dir", folder / "run"), logged_rate(folder / "run")
        if also_bf16:
            timed(*run, "--precision", "bf16", "--save-dir", folder / "bf16")
            narrow = logged_rate(folder / "bf16")
            print(f"{name} in bf16: {narrow / rate:.2f} x lmkit's default; {narrow:,.0f} tokens/s")
        timed(*LMKIT, "convert", "--to", "hf", folder / "run", folder / "peer")
        theirs = timed(__file__, "--peer", folder, size, "--updates", updates)
        their_rate, share = map(float, theirs.lines[-1].split())
    print(
        f"{name}: {rate / their_rate:.2f} x; lmkit {rate:,.0f} tokens/s, {rate * share:.0%} of the "
        f"peak, {ours.gigabytes:.1f} GB; transformers {their_rate:,.0f}, {theirs.gigabytes:.1f} GB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--glue", type=Path, help="GLUE's folder, for MRPC and RTE")
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.peer:
        run_peer(Path(given.peer[0]), int(given.peer[1]), given.updates)
    else:
        for case in given.cases or [name for name in CASES if CASES[name][1] or given.glue]:
            compare(case, *CASES[case], given.updates, given.glue, given.bf16)
