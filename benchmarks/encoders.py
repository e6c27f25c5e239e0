"""Times `lmkit predict` against transformers for each later encoder, on texts of mixed lengths.

    python benchmarks/encoders.py ARTICLES
    python benchmarks/encoders.py ARTICLES --models modernbert deberta --count 200

The texts are the first 8 to 320 words of articles, evenly spread on a logarithmic scale. Each model
gets a new classifier; DeBERTa and CamemBERT have random weights at their base size. transformers
sorts the texts by length, and has the batch size that was fastest in a trial. Whole processes are
timed, and then again with one text, to show the ratio without the time to start.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from common import CUT, LMKIT, race, timed

PUBLISHED = {
    "albert": "albert/albert-base-v2",
    "modernbert": "answerdotai/ModernBERT-base",
    "distilbert": "distilbert/distilbert-base-uncased",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_V3 = {"relative_attention": True, "position_biased_input": False, "pos_att_type": "p2c|c2p"}
_V3 |= {"position_buckets": 256, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
# The type, its settings, and the model whose tokenizer stands in.
RANDOM = {
    "deberta": ("deberta-v2", _BASE | _V3 | {"intermediate_size": 3072}, "albert"),
    "camembert": ("camembert", {"vocab_size": 32005, "max_position_embeddings": 514}, "mpnet"),
}
LONGEST, BATCH_SIZES = 384, (2, 4, 8, 16)


def save(name: str, folder: str) -> None:
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    if name in RANDOM:
        kind, settings, name = RANDOM[name]
        model = AutoModelForSequenceClassification.from_config(
            AutoConfig.for_model(kind, **settings)
        )
    else:
        model = AutoModelForSequenceClassification.from_pretrained(PUBLISHED[name])
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(PUBLISHED[name], model_max_length=LONGEST).save_pretrained(folder)


def peer(folder: str, path: str, *sizes: str) -> None:
    """Prints the first label's probability for each text, or else the fastest of several sizes."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [json.loads(line)["text"] for line in Path(path).read_text("utf-8").splitlines()]
    inputs = tokenizer(texts, truncation=True).input_ids
    order = sorted(range(len(texts)), key=lambda number: len(inputs[number]))
    shares, seconds = {}, {}
    for size in map(int, sizes):
        began = time.perf_counter()
        for start in range(0, len(order), size):
            numbers = order[start : start + size]
            batch = tokenizer.pad({"input_ids": [inputs[n] for n in numbers]}, return_tensors="pt")
            with torch.inference_mode():
                found = model(**batch).logits.softmax(1)[:, 0].tolist()
            shares.update(zip(numbers, found, strict=True))
        seconds[size] = time.perf_counter() - began
    print(
        *[min(seconds, key=seconds.get)] if sizes[1:] else map(shares.get, sorted(shares)), sep="\n"
    )


def compare(name: str, texts: list[str], rounds: int, folder: Path) -> None:
    timed(__file__, "save", name, folder)
    # Neighbours in length, so that the trial's batches have as little padding as the real ones.
    middle = sorted(texts, key=len)[2 * len(texts) // 3 - 16 :][:16]
    files = {"all": texts, "trial": middle, "one": ["A text."]}
    for file, lines in files.items():
        rows = "".join(json.dumps({"text": line}) + "\n" for line in lines)
        (folder / f"{file}.jsonl").write_text(rows)
    (size,) = timed(__file__, "peer", folder, folder / "trial.jsonl", *BATCH_SIZES).lines

    def systems(path: Path) -> dict[str, tuple]:
        own = (*LMKIT, "predict", "--model", folder, "--input", path, "--device", "cpu")
        return {"lmkit": (*own, *CUT), "transformers": (__file__, "peer", folder, path, size)}

    ours, theirs = race(systems(folder / "all.jsonl"), rounds).values()
    our_start, their_start = (timed(*x).seconds for x in systems(folder / "one.jsonl").values())
    shares = (json.loads(line)["scores"]["LABEL_0"] for line in ours.lines)
    gap = max(abs(a - float(b)) for a, b in zip(shares, theirs.lines, strict=True))
    started = (theirs.seconds - their_start) / (ours.seconds - our_start)
    print(
        f"{name}: lmkit {ours}; transformers, batch {size}, {theirs}; "
        f"ratio {theirs.seconds / ours.seconds:.2f}, and {started:.2f} once started; "
        f"probabilities within {gap:.0e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("articles", type=Path)
    parser.add_argument("--models", nargs="+", default=[*PUBLISHED, *RANDOM])
    parser.add_argument("--count", type=int, default=128, help="texts to take")
    parser.add_argument("--rounds", type=int, default=1)
    options, rng = parser.parse_args(), random.Random(0)
    articles = options.articles.read_text("utf-8").splitlines()[: options.count]
    texts = [" ".join(line.split()[: int(8 * 40 ** rng.random())]) for line in articles]
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, texts, options.rounds, Path(folder))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", *rest]:
            save(*rest)
        case ["peer", *rest]:
            peer(*rest)
        case _:
            main()
