"""Times `lmkit serve` against the command line, and against a plain wrapper of transformers.

    python benchmarks/serving.py summarise ARTICLES --count 32
    python benchmarks/serving.py embed ARTICLES --count 2000 --texts-per-request 1 16

Each client sends its next request when the last is answered. Loading is not timed: the command
line's time is that for the inputs, less that for one short input. The clients share the machine.
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from threading import Lock, local

import numpy as np
from common import LMKIT, timed
from peers import BEAM, BLOCKED, MODELS, transformers_work

EMBEDDER, PASSAGE_WORDS, ROUNDS = "sentence-transformers/all-MiniLM-L6-v2", 80, 3
SEARCH = {"beam": BEAM, "no_repeat_ngram": BLOCKED, "long_texts": "cut"}
SHORTEST = {"min_len": 0, "max_len": 1}


def wrapper(port: str) -> None:
    """What a user would write: a call for each request. The calls take turns at the cores."""
    import uvicorn
    from fastapi import FastAPI

    app, summarise, lock = FastAPI(), transformers_work("summarise"), Lock()

    @app.post("/v1/completions")
    def complete(body: dict) -> dict:
        with lock:
            return {"choices": [{"text": text} for text in summarise(body["prompt"])]}

    uvicorn.run(app, port=int(port), log_level="warning")


@contextmanager
def started(*arguments: object) -> Iterator[int]:
    """The last argument is followed by the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, *map(str, arguments), str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def load(
    port: int, route: str, bodies: list[dict], clients: int
) -> tuple[float, list[float], list[bytes]]:
    """The seconds for all, each request's latency, and the answers."""
    own = local()

    def ask(body: dict) -> tuple[float, bytes]:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection("127.0.0.1", port)
        began = time.perf_counter()
        own.connection.request(
            "POST", route, json.dumps(body), {"Content-Type": "application/json"}
        )
        answer = (response := own.connection.getresponse()).read()
        assert response.status == 200, answer
        return time.perf_counter() - began, answer

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies, answers = zip(*pool.map(ask, bodies), strict=True)
    return time.perf_counter() - began, list(latencies), list(answers)


def command_line(texts: list[str], command: tuple, for_one: tuple = ()) -> tuple[float, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        (one := Path(folder, "one.txt")).write_text("A text.\n")
        (every := Path(folder, "all.txt")).write_text("\n".join(texts) + "\n", encoding="utf-8")
        command = (*LMKIT, *command, "--device", "cpu", "--input-format", "lines", "--input")
        start = min(timed(*command, one, *for_one).seconds for _ in range(2))
        whole = timed(*command, every)
    print(f"command line: {len(texts) / (whole.seconds - start):.3f} inputs/s", flush=True)
    return len(texts) / (whole.seconds - start), whole.lines


def report(name: str, rate: float, against: float, latencies: list[float]) -> None:
    median, worst = np.percentile(latencies, [50, 99])
    print(
        f"{name}: {rate:.3f} inputs/s, {rate / against:.0%} of the command line's; "
        f"latency {median:.3f} s at the median, {worst:.3f} s at the 99th percentile",
        flush=True,
    )


def flags(settings: dict) -> tuple[str, ...]:
    return tuple(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())


def summarise(articles: list[str], options: argparse.Namespace) -> None:
    articles, model, route = articles[: options.count], MODELS["summarise"], "/v1/completions"
    rate, lines = command_line(
        articles, ("generate", "--model", model, *flags(SEARCH)), flags(SHORTEST)
    )
    bodies = [{"prompt": [article]} | SEARCH for article in articles]
    with started(*LMKIT, "serve", "--model", model, "--device", "cpu", "--port") as port:
        short = {"prompt": "The harbour froze in May.", "min_len": 0, "max_len": 8}
        load(port, route, [short], 1)
        seconds, latencies, answers = load(port, route, bodies, options.clients)
        report("lmkit serve", served := len(bodies) / seconds, rate, latencies)
        texts = [json.loads(each)["choices"][0]["text"] for each in answers]
        print(f"  {sum(map(str.__eq__, texts, lines))} of {len(lines)} texts as the command line's")
        with ThreadPoolExecutor(1) as other:
            long = other.submit(load, port, route, [{"prompt": articles[:4]} | SEARCH], 1)
            time.sleep(1)
            quick = load(port, route, [short], 1)[0]
            print(f"  a short request took {quick:.1f} s, during one of {long.result()[0]:.1f} s")
    if bodies := bodies[: options.peer_count]:
        with started(__file__, "wrapper") as port:
            seconds, latencies, _ = load(port, route, bodies, options.clients)
        report("transformers behind FastAPI", len(bodies) / seconds, rate, latencies)
        print(f"lmkit serve is {served * seconds / len(bodies):.2f} times as fast")


def embed(articles: list[str], options: argparse.Namespace) -> None:
    words, rng = " ".join(articles).split(), np.random.default_rng(0)
    edges = np.cumsum([0, *rng.integers(8, PASSAGE_WORDS, options.count, endpoint=True)])
    texts = [" ".join(words[start:end]) for start, end in pairwise(edges)]
    assert texts[-1], "the file has too little text"
    rates, runs = [], {size: [] for size in options.texts_per_request}
    with started(*LMKIT, "serve", "--model", EMBEDDER, "--device", "cpu", "--port") as port:
        load(port, "/v1/embeddings", [{"input": "A text."}], 1)
        # In turns, as the machine's speed drifts.
        for _ in range(ROUNDS):
            rates.append(command_line(texts, ("predict", "--model", EMBEDDER))[0])
            for size, found in runs.items():
                bodies = [{"input": texts[n : n + size]} for n in range(0, len(texts), size)]
                found.append(load(port, "/v1/embeddings", bodies, options.clients)[:2])
    for size, found in runs.items():
        seconds, latencies = zip(*found, strict=True)
        rate = len(texts) / np.median(seconds)
        report(f"lmkit serve, {size} in a request", rate, np.median(rates), np.ravel(latencies))


def main() -> None:
    jobs = {"summarise": summarise, "embed": embed}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("articles", type=Path)
    parser.add_argument("--count", type=int, default=32, help="inputs to take")
    parser.add_argument("--peer-count", type=int, help="inputs for the wrapper; default: all")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--texts-per-request", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    jobs[options.job](options.articles.read_text("utf-8").removesuffix("\n").split("\n"), options)


if __name__ == "__main__":
    wrapper(sys.argv[2]) if sys.argv[1:2] == ["wrapper"] else main()
