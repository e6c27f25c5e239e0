"""Times lmkit's encoders against ONNX Runtime and OpenVINO on a CPU.

    pip install onnx onnxruntime && pip install --no-deps openvino nncf
    python benchmarks/runtimes.py embed ARTICLES
    python benchmarks/runtimes.py embed ARTICLES --model google-bert/bert-base-uncased --count 1000
    python benchmarks/runtimes.py rerank ARTICLES
    python benchmarks/runtimes.py one-text ARTICLES

`embed` times whole processes. The other two time requests to running servers, one at a time. Each
peer sorts its inputs by length, and has the graph, the number of streams and the batch size that
were fastest in a trial. Its model is converted beforehand, and its process has no torch in it.
OpenVINO's int8 is calibrated on texts like those that are timed.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import runtime_peers
from common import CUT, LMKIT, mixed_texts, race, timed
from huggingface_hub import snapshot_download
from serving import EMBEDDER, load, started

PEER, RERANKER = runtime_peers.__file__, "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES, QUERY = 100, "who was hurt in the accident on the motorway"
MODEL_FILES = ["*.json", "*.txt", "model.safetensors"]


def written(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepared(options: argparse.Namespace, like: list[dict], trial: list[dict]) -> dict[str, str]:
    """Converts the model, and gives each peer's best settings. Both are kept in the folder."""
    folder, found = options.folder, {}
    if not (folder / "static-int8.xml").exists():
        timed(PEER, "export", options.model, folder, written(folder / "calibration.jsonl", like))
    for peer, precision in runtime_peers.GRAPHS:
        if precision in options.precisions:
            if not (kept := folder / f"{options.job}-{peer}-{precision}.json").exists():
                inputs = written(folder / "trial.jsonl", trial)
                kept.write_text(timed(PEER, "trial", folder, peer, precision, inputs).lines[-1])
            found[f"{peer} {precision}"] = kept.read_text()
            print("graph, streams and batch size:", kept.read_text(), flush=True)
    return found


def embed(options: argparse.Namespace) -> None:
    folder, texts = options.folder, mixed_texts(options.articles, options.count + 300)
    rows = [{"text": text} for text in texts]
    like, rows = rows[:300], rows[300:]
    # Neighbours in length, so that the trial's batches have as little padding as the real ones.
    by_length, run = sorted(rows, key=lambda row: len(row["text"])), len(rows) // 80
    trial = [row for share in (0.3, 0.8) for row in by_length[int(share * len(rows)) :][:run]]
    peers, inputs = prepared(options, like, trial), written(folder / "inputs.jsonl", rows)
    own = (*LMKIT, "predict", "--model", options.model, "--task", "embedding", "--input", inputs)
    own += (*CUT, "--overwrite", "--device", "cpu", "--precision")
    systems = {f"lmkit {each}": (*own, each, "--output") for each in options.precisions}
    systems |= {name: (PEER, "embed", folder, settings, inputs) for name, settings in peers.items()}
    outputs = {name: folder / f"{name}.npy" for name in systems}
    timings = race({name: (*each, outputs[name]) for name, each in systems.items()}, options.rounds)
    # Before this process grows, as a child's peak starts at its parent's size.
    print("importing torch:", timed("-c", "import torch"))
    vectors = {name: np.load(path) for name, path in outputs.items()}
    units = {name: x / np.linalg.norm(x, axis=1, keepdims=True) for name, x in vectors.items()}
    for name, timing in timings.items():
        ratio = timing.seconds / timings[f"lmkit {name.split()[1]}"].seconds
        cosine = (units[name] * next(iter(units.values()))).sum(1).mean()
        print(f"{name}: {timing}; {ratio:.2f} x lmkit's time; cosine with the first {cosine:.5f}")


def requests(options: argparse.Namespace) -> None:
    if options.job == "rerank":
        texts = mixed_texts(options.articles, 5 * PASSAGES, words=(30, 120))
        rows, route = [{"query": QUERY, "text": text} for text in texts], "/v1/rerank"
        bodies = [{"query": QUERY, "documents": texts[n::5]} for n in range(5)]
        peers = prepared(options, rows, rows[:PASSAGES])
    else:
        texts, route = mixed_texts(options.articles, 300, words=(4, 32)), "/v1/embeddings"
        rows, bodies = [{"text": text} for text in texts], [{"input": text} for text in texts]
        peers = prepared(options, rows, rows[:1])
    own = (*LMKIT, "serve", "--model", options.model, "--device", "cpu", "--precision")
    systems = {f"lmkit {each}": (*own, each, "--port") for each in options.precisions}
    systems |= {name: (PEER, "serve", options.folder, settings) for name, settings in peers.items()}
    latencies: dict[str, list[float]] = {name: [] for name in systems}
    with ExitStack() as running:
        ports = {name: running.enter_context(started(*each)) for name, each in systems.items()}
        for turn in range(1 + options.rounds):
            for name, port in ports.items():
                # The first turn lets each server warm up.
                latencies[name] += load(port, route, bodies, 1)[1] * bool(turn)
    medians = {name: np.median(each) for name, each in latencies.items()}
    for name, median in medians.items():
        ratio = median / medians[f"lmkit {name.split()[1]}"]
        print(f"{name}: {1000 * median:.1f} ms at the median; {ratio:.2f} x lmkit's time")


def main() -> None:
    jobs = {"embed": embed, "rerank": requests, "one-text": requests}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("articles", type=Path)
    parser.add_argument("--model", help="a BERT on the hub")
    parser.add_argument("--count", type=int, default=10_000, help="texts to embed")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"], help="also bf16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps a model's conversions for the next run")
    options = parser.parse_args()
    name = options.model or (RERANKER if options.job == "rerank" else EMBEDDER)
    options.model = snapshot_download(name, allow_patterns=MODEL_FILES)
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        options.folder.mkdir(exist_ok=True)
        jobs[options.job](options)


if __name__ == "__main__":
    main()
