"""Training speed against transformers, in real tokens a second, on the same model and batches.

    python benchmarks/training.py [CASE...] [--glue FOLDER] [--updates 4]

Pre-training cases use random weights and random text, and need no network. lmkit is timed by its
own metrics.jsonl. transformers gets fused AdamW, clipping and the same dropout. The first update
is not counted. On a GPU both are compiled, and transformers' better rate of the two ways is taken.
With --bf16, lmkit also runs in that precision, for a processor that has it.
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


def run_lmkit(command: tuple, run: Path) -> tuple[float, float]:
    """Tokens a second, and gigabytes at the peak."""
    timing = timed(*command, "--save-dir", run)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    rate = median(line["tokens_per_second"] for line in lines[1:])
    return rate, lines[-1].get("peak_memory_gb", timing.gigabytes)


def run_peer(folder: Path, size: int, updates: int) -> None:
    """Prints tokens a second, the seconds that a token needs at the peak, and a GPU's memory."""
    import transformers

    from lmkit.checkpoints.loading import load_bundle
    from lmkit.data.sizes import order_of
    from lmkit.data.store import DataFolder
    from lmkit.runtime.devices import Placement, peak_memory, peak_rate
    from lmkit.tasks.base import task_of
    from lmkit.training.speed import FlopCounter

    task = task_of(load_bundle(str(folder / "run")))
    examples, ours = task.examples(DataFolder(folder / "data").open("train")), task.bundle.model
    order = order_of(examples.sizes, 1, 1)[: size * updates].reshape(updates, size)
    batches, pad = [examples.batch(1, 1, indices) for indices in order], task.tokenizer["pad"]
    work = sum(map(FlopCounter(ours).of, batches)) / sum(batch.input_tokens for batch in batches)
    auto = getattr(transformers, f"AutoModelFor{CLASSES[task.name]}")
    del task, examples, ours

    # Not `place`, which also tunes the allocator and attention for lmkit.
    placement = (
        Placement(torch.device("cuda"), "bf16")
        if torch.cuda.is_available()
        else Placement(torch.device("cpu"), "fp32")
    )
    device, is_gpu = placement.device, placement.device.type == "cuda"
    model = auto.from_pretrained(folder / "peer").to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def rate_of(batch) -> float:
        inputs, began = padded_inputs(batch, pad), time.perf_counter()
        inputs = {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}
        with placement.autocast():
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return batch.input_tokens / (time.perf_counter() - began)

    rate = median([rate_of(batch) for batch in batches][1:])
    if is_gpu:
        for layer in model.modules():
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                layer.compile(dynamic=True)
        rate = max(rate, median([rate_of(batch) for batch in batches][1:]))
    held = peak_memory(device) / 1e9 if is_gpu else 0
    # Several tries, so that one slow moment of the machine cannot lower it.
    peak = max(peak_rate(placement, 8192 if is_gpu else 2048) for _ in range(4))
    print(rate, work / peak, held)


def compare(
    name: str,
    options: str,
    vocabulary: int | None,
    updates: int,
    glue: Path | None = None,
    also_bf16: bool = False,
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
        run += ("--dropout-until", 1) * ("bart" in options)
        run += ("--compile",) * torch.cuda.is_available()
        rate, our_memory = run_lmkit(run, folder / "run")
        if also_bf16:
            narrow, _ = run_lmkit((*run, "--precision", "bf16"), folder / "bf16")
            print(f"{name} in bf16: {narrow / rate:.2f} x lmkit's default; {narrow:,.0f} tokens/s")
        timed(*LMKIT, "convert", "--to", "hf", folder / "run", folder / "peer")
        theirs = timed(__file__, "--peer", folder, size, "--updates", updates)
        their_rate, share, held = map(float, theirs.lines[-1].split())
    print(
        f"{name}: {rate / their_rate:.2f} x; lmkit {rate:,.0f} tokens/s, {rate * share:.0%} of the "
        f"peak, {our_memory:.1f} GB; transformers {their_rate:,.0f}, "
        f"{held or theirs.gigabytes:.1f} GB",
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
