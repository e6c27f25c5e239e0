"""bert-large and bart-large against transformers on one GPU, with random weights and no network.

    python benchmarks/gpu.py [--tiny]

--tiny runs the same steps at a size for a CPU, to show that they work.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from training import compare, random_corpus

import lmkit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--tiny", action="store_true")
tiny = parser.parse_args().tiny
size, updates, scale = ("tiny", 3, 16) if tiny else ("large", 30, 1)
bert, bart = 30522 // scale, 50265 // scale

compare(
    f"bert-{size}",
    f"--arch bert-{size} --batch-size {64 // scale} --tokens-per-sample 128",
    bert,
    updates,
)
compare(
    f"bart-{size}",
    f"--arch bart-{size} --batch-size {16 // scale} --tokens-per-sample 512",
    bart,
    updates,
)


def seconds_of(work: Callable[[], object]) -> float:
    """After a first run, which chooses kernels."""
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as name:
    folder, count, length = Path(name), 64 // scale, 80 // scale
    data = random_corpus(folder, bart, 800 * count)
    run = lmkit.pretrain(
        data, arch=f"bart-{size}", max_update=1, batch_size=1, save_dir=folder / "run"
    )
    words = (folder / "text").read_text().split()
    texts = [" ".join(words[700 * n :][: 300 + 400 * n // count]) for n in range(count)]
    model = lmkit.load(run)
    ours = seconds_of(
        lambda: model.generate(texts, beam=5, no_repeat_ngram=3, min_len=length, max_len=length)
    )

    device, kind = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    exported = lmkit.convert(run, folder / "peer", to="hf")
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(exported, dtype=kind).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    search = {
        "num_beams": 5,
        "no_repeat_ngram_size": 3,
        "min_length": length + 1,
        "max_length": length + 2,
    }

    def in_batches(batch_size: int) -> None:
        for start in range(0, count, batch_size):
            batch = tokenizer(texts[start : start + batch_size], padding=True, return_tensors="pt")
            tokenizer.batch_decode(peer.generate(**batch.to(device), **search))

    theirs = min(seconds_of(lambda n=n: in_batches(n)) for n in (count // 4, count))
    ratio = theirs / ours
    print(f"generation: {ratio:.2f} x; lmkit {ours:.1f} s, transformers {theirs:.1f} s")
