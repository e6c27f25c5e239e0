"""The timed parts of gpu.py, which runs each in a process of its own."""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from training import compare, random_corpus

import lmkit
from lmkit.training.train_step import TrainStep

TINY = "--tiny" in sys.argv
SIZE, UPDATES, SHRINK = ("tiny", 3, 16) if TINY else ("large", 20, 1)
VOCABULARY = {"bert": 30522 // SHRINK, "bart": 50265 // SHRINK}
BATCH = {"bert": (128 // SHRINK, 128), "bart": (32 // SHRINK, 512)}
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


def pretraining(family: str) -> None:
    size, length = BATCH[family]
    options = f"--arch {family}-{SIZE} --batch-size {size} --tokens-per-sample {length}"
    compare(f"{family}-{SIZE}", options, VOCABULARY[family], UPDATES)


def untrained(family: str, folder: Path) -> Path:
    data = random_corpus(folder, VOCABULARY[family], 5000)
    options = {"max_update": 1, "batch_size": 1, "save_dir": folder / "run"}
    return lmkit.pretrain(data, arch=f"{family}-{SIZE}", **options)


def texts_of(family: str, count: int, shortest: int, longest: int) -> list[str]:
    rng, words = random.Random(0), [f"w{number}" for number in range(VOCABULARY[family] - 5)]
    return [" ".join(rng.choices(words, k=rng.randint(shortest, longest))) for _ in range(count)]


def finetuning(folder: Path) -> None:
    size = 64 // SHRINK
    rows = [f"{text}\t{len(text) % 2}\n" for text in texts_of("bert", size * UPDATES, 8, 256)]
    (folder / "SST-2").mkdir()
    (folder / "SST-2/train.tsv").write_text("".join(["sentence\tlabel\n", *rows]))
    compare(
        "SST-2", f"--model {untrained('bert', folder)} --batch-size {size}", None, UPDATES, folder
    )


def seconds_of(work: Callable[[list[str]], object], texts: list[str]) -> float:
    """After a short first run, which chooses kernels."""
    work(texts[:2])
    began = time.perf_counter()
    work(texts)
    return time.perf_counter() - began


def race(
    run: Path, ours: Callable, auto: type, theirs: Callable, texts: list[str], sizes: tuple
) -> None:
    """transformers gets its texts sorted by length, and the best of these batch sizes."""
    our_time = seconds_of(ours, texts)
    exported = lmkit.convert(run, Path(run).parent / "peer", to="hf")
    peer = auto.from_pretrained(exported, dtype=DTYPE).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)

    @torch.inference_mode()
    def in_batches(texts: list[str], size: int) -> None:
        texts = sorted(texts, key=len, reverse=True)
        for start in range(0, len(texts), size):
            batch = tokenizer(texts[start : start + size], padding=True, return_tensors="pt")
            theirs(peer, tokenizer, batch.to(DEVICE))

    best = min(seconds_of(lambda each, n=n: in_batches(each, n), texts) for n in sizes)
    print(f"{best / our_time:.2f} x; lmkit {our_time:.2f} s, transformers {best:.2f} s")


def embedding(folder: Path) -> None:
    def mean_states(peer, tokenizer, batch) -> None:
        real = batch["attention_mask"][..., None]
        ((peer(**batch).last_hidden_state * real).sum(1) / real.sum(1)).cpu()

    model = lmkit.load(run := untrained("bert", folder))
    texts, sizes = texts_of("bert", 4096 // SHRINK**2, 8, 256), (64 // SHRINK, 256 // SHRINK)
    race(
        run,
        partial(model.predict, task="embedding"),
        transformers.AutoModel,
        mean_states,
        texts,
        sizes,
    )


def generation(folder: Path) -> None:
    length, count = 80 // SHRINK, 128 // SHRINK
    model = lmkit.load(run := untrained("bart", folder))

    def ours(texts: list[str]) -> None:
        model.generate(texts, beam=5, no_repeat_ngram=3, min_len=length, max_len=length)

    def theirs(peer, tokenizer, batch) -> None:
        lengths = {"min_length": length + 1, "max_length": length + 2}
        tokenizer.batch_decode(
            peer.generate(**batch, num_beams=5, no_repeat_ngram_size=3, **lengths)
        )

    texts, sizes = texts_of("bart", count, 300, 700), (count // 4, count // 2)
    race(run, ours, transformers.AutoModelForSeq2SeqLM, theirs, texts, sizes)


def profile(folder: Path) -> None:
    """Of the last of a few updates of BERT."""
    profiler, (size, length) = torch.profiler.profile(), BATCH["bert"]

    def update(train_step, wanted, state, dropout, plain=TrainStep.update):
        with profiler if state.update == 2 else nullcontext():
            return plain(train_step, wanted, state, dropout)

    data = random_corpus(folder, VOCABULARY["bert"], 4 * size * length)
    options = {"batch_size": size, "tokens_per_sample": length, "save_dir": folder / "run"}
    with patch.object(TrainStep, "update", update):
        lmkit.pretrain(data, arch=f"bert-{SIZE}", max_update=3, **options)
    events = profiler.key_averages()
    order = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
    print(events.table(order, row_limit=15, max_name_column_width=50))
    waits = sum(each.count for each in events if each.key == "cudaStreamSynchronize")
    print(f"waits for the device in the update: {waits}")


if __name__ == "__main__":
    if (part := sys.argv[1]) in VOCABULARY:
        pretraining(part)
    else:
        parts = {each.__name__: each for each in (finetuning, embedding, generation, profile)}
        with tempfile.TemporaryDirectory() as name:
            parts[part](Path(name))
