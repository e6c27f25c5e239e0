"""The key, the limits, hanging up, stopping, and malformed input."""

import json
import random
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.serving.server import JSON, eventually, serving
from tests.support import sentences

pytestmark = pytest.mark.xdist_group("serving")
KEY, SECRET = "k3y-of-the-test", "the client's private words"
LIMITS = """--max-body-bytes 20000 --max-inputs 2000 --max-request-tokens 2500 --max-beam 4
--max-len 90 --max-values 200000 --max-queue 3 --batch-size 2"""
# Two at a time, these would take 90,000 steps.
ENDLESS = {"prompt": [[9]] * 2000, "min_len": 90}


@pytest.fixture(scope="module")
def guarded(models):
    with serving({"gpt": models["gpt"]}, *LIMITS.split(), key=KEY) as running:
        yield running
        assert KEY not in running.log
        assert "private" not in running.log


def in_flight(server):
    return server.metric("lmkit_requests_in_flight")


def test_every_route_but_health_needs_the_key(guarded):
    routes = [*guarded.ask("/openapi.json")[1]["paths"], "/docs", "/openapi.json", "/private"]
    for headers in ({}, {"Authorization": f"Bearer {KEY[:-1]}é"}, {"Authorization": KEY}):
        for route in routes:
            status, answer = guarded.ask(route, None, headers)
            assert status == (200 if route == "/health" else 401)
        status, answer = guarded.ask("/v1/completions", {"prompt": SECRET}, JSON | headers)
        assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        assert guarded.ask("/health", {}, headers)[0] == 401
    assert guarded("completions", prompt=SECRET, max_tokens=1)["model"] == "gpt"
    assert "private" not in guarded.ask("/metrics")[1]


def test_listening_beyond_this_machine_needs_a_key_or_a_flag(cli, monkeypatch):
    bound = []
    monkeypatch.delenv("LMKIT_API_KEY", raising=False)
    monkeypatch.setattr(socket.socket, "bind", lambda _, address: bound.append(address[0]))
    command = "serve --model ./absent --host"
    assert "--no-api-key" in cli.fails(command, "0.0.0.0")
    assert not bound
    for options in ("0.0.0.0 --no-api-key", "0.0.0.0 --api-key k", "127.0.0.1"):
        assert "does not exist" in cli.fails(command, options)
    assert bound == ["0.0.0.0", "0.0.0.0", "127.0.0.1"]


HALF_A_HEADER = b"POST /v1/predict HTTP/1.1\r\nHost: a\r\nContent-"


def test_clients_that_stall_are_dropped_and_do_not_hold_up_a_stop(models):
    quick = (
        "import lmkit.serving.server as s, lmkit_cli.main as m; s._SECONDS_STALLED = 1; m.start()"
    )
    with serving({"gpt": models["gpt"]}, program=[sys.executable, "-c", quick]) as server:
        *idle, slow = (socket.create_connection(("127.0.0.1", server.port), 20) for _ in range(3))
        idle[0].sendall(HALF_A_HEADER)
        slow.sendall(HALF_A_HEADER + b"Length: 99\r\n\r\n{")
        for client in idle:
            with client, suppress(ConnectionResetError):
                assert client.recv(1) == b""
        server.process.terminate()
        with slow:
            assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    "body",
    [
        {
            "task": "zero-shot",
            "inputs": ["a"],
            "template": "{}" * 500,
            "labels": [f"{n} {'a' * 900}" for n in range(60)],
        },
        {
            "task": "zero-shot-choice",
            "inputs": [{"context": "a " * 15000, "choices": ["a"] * 7000}],
        },
        {"model": "answers", "inputs": [{"question": "a " * 15000, "contexts": ["a"] * 7000}]},
    ],
    ids=["zero-shot", "zero-shot-choice", "span-qa"],
)
def test_a_small_request_for_much_work_is_refused_before_any(body, server):
    assert len(json.dumps(body)) < 70_000
    assert "counting each use" in server.refusal("predict", **{"model": "gpt"} | body)["message"]


def test_zero_shot_counts_all_its_tokens_before_it_reads_any(server):
    body = {"inputs": ["The red cat"] * 1000, "labels": [f"a {n}" for n in range(100)]}
    before = server.ask("/metrics")[1]
    assert "tokens" in server.refusal("predict", model="gpt", task="zero-shot", **body)["message"]
    passes = [re.findall(r"batch_size_sum.*", str(x)) for x in (before, server.ask("/metrics")[1])]
    assert passes[0] == passes[1]


def test_limits(guarded):
    assert "20,000 bytes" in guarded.refusal("completions", 413, prompt=SECRET * 1000)["message"]
    assert guarded.ask("/v1/completions", iter([b" " * 9000] * 3))[0] == 413
    for route, body, said in [
        ("embeddings", {"input": ["a"] * 2001}, "2,001 inputs"),
        ("embeddings", {"input": [SECRET] * 200}, "limit is 2,500"),
        (
            "predict",
            {"inputs": ["a"] * 900, "task": "features", "layers": "0,1,2,0,1,2"},
            "200,000 numbers",
        ),
        ("completions", ENDLESS | {"logprobs": 1}, "limit is 200,000"),
        ("completions", {"prompt": [[9, 9]] * 1300}, "2,600 tokens"),
        ("completions", {"prompt": SECRET, "beam": 5}, "limit is 4"),
        ("completions", {"prompt": SECRET, "max_tokens": 91}, "limit is 90"),
    ]:
        assert said in guarded.refusal(route, **body)["message"]
    assert guarded("completions", prompt=[9], min_len=90)["usage"]["completion_tokens"] == 90


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_hangs_up_frees_its_place(guarded, stream):
    with ExitStack() as connections:
        for _ in range(3):
            guarded.send(
                connections.enter_context(guarded.connect()),
                "/v1/completions",
                ENDLESS | {"stream": stream},
            )
        eventually(lambda: in_flight(guarded) == 3 and guarded.metric("lmkit_queue_length") > 4000)
        assert guarded.refusal("completions", 429, prompt="a")["code"] == "queue_full"
        assert guarded.ask("/health") == (200, {"status": "ok"})
        steps = guarded.metric("lmkit_batch_size_count")
    eventually(lambda: not (in_flight(guarded) or guarded.metric("lmkit_queue_length")))
    assert guarded.metric("lmkit_batch_size_count") - steps < 10_000


def test_a_short_request_does_not_wait_for_a_long_one(guarded):
    with guarded.connect() as connection:
        guarded.send(connection, "/v1/completions", ENDLESS)
        eventually(lambda: guarded.metric("lmkit_queue_length"))
        guarded("completions", prompt="a", max_tokens=2)
        guarded("embeddings", input="a")
        assert guarded.metric("lmkit_queue_length") > 1000
    eventually(lambda: not in_flight(guarded))


def test_metrics_count_requests_and_tokens(guarded):
    def counts():
        own = {"route": "/v1/completions"}
        return [
            guarded.metric("lmkit_requests_total", **own, status="200"),
            guarded.metric("lmkit_request_seconds_count", **own),
            *(guarded.metric("lmkit_tokens_total", kind=kind) for kind in ("input", "output")),
        ]

    before = counts()
    guarded("completions", prompt=[9, 10, 11], min_len=5, max_tokens=5)
    guarded.refusal("completions", prompt=5)
    assert [a - b for a, b in zip(counts(), before, strict=True)] == [1, 2, 3, 5]


def test_sigterm_finishes_the_requests_in_flight_and_a_fault_stays_out_of_the_log(models):
    sabotage = "import lmkit.registry as r; r.tasks['features'].predict = lambda *_: {}[SECRET]"
    program = f"SECRET = {SECRET!r}\n{sabotage}\nfrom lmkit_cli.main import start; start()"
    with (
        serving(
            {"gpt": models["gpt"]}, "--batch-size", "1", program=[sys.executable, "-c", program]
        ) as server,
        server.connect() as connection,
    ):
        error = server.refusal("predict", 500, task="features", inputs=["a"])
        assert error["type"] == "server_error"
        assert "/v1/predict failed with KeyError" in server.log
        assert "private" not in server.log + error["message"]

        server.send(
            connection, "/v1/completions", {"prompt": [[9]] * 20, "min_len": 50, "max_tokens": 50}
        )
        eventually(lambda: server.metric("lmkit_queue_length"))
        server.process.send_signal(signal.SIGTERM)
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1000
        assert server.process.wait(60) == 0


def test_a_client_that_stops_reading_loses_its_place_and_a_second_signal_ends_the_wait(models):
    program = (
        "import lmkit.serving.gate as g, lmkit_cli.main as m; g._SECONDS_OF_PATIENCE = 1; m.start()"
    )
    with (
        serving({"gpt": models["gpt"]}, program=[sys.executable, "-c", program]) as server,
        server.connect() as deaf,
        server.connect() as patient,
    ):
        large = {"prompt": ["a" * 2000] * 1000, "echo": True, "n": 4, "temperature": 0}
        server.send(deaf, "/v1/completions", large | {"max_tokens": 1, "stream": True})
        eventually(lambda: server.metric("lmkit_requests_total", route="/v1/completions"))
        assert "without completing" in server.log

        server.send(patient, "/v1/completions", ENDLESS | {"beam": 16})
        eventually(lambda: server.metric("lmkit_queue_length") > 1000)
        server.process.send_signal(signal.SIGTERM)
        server.process.send_signal(signal.SIGINT)
        assert patient.getresponse().status == 503
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_mistakes_at_the_start(cli, monkeypatch):
    assert "a name of its own" in cli.fails("serve --model a=x --model a=y")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"--port {port}" in cli.fails(f"serve --model x --port {port}")
    monkeypatch.setenv("LMKIT_API_KEY", "")
    assert "is empty" in cli.fails("serve --model x --port 0")


SOUND = [
    (
        "completions",
        {"model": "gpt", "prompt": "The", "max_tokens": 3, "temperature": 1, "stop": "x"},
    ),
    (
        "completions",
        {"model": "bart", "prompt": ["The cat."], "max_tokens": 3, "beam": 2, "logprobs": 1},
    ),
    ("completions", {"model": "gpt", "prompt": [9], "max_tokens": 3, "stream": True}),
    ("embeddings", {"model": "classifier", "input": sentences(3)}),
    ("rerank", {"model": "regression", "query": "a", "documents": ["b", "c"]}),
    ("predict", {"model": "classifier", "inputs": [{"text": "A cat."}]}),
    ("predict", {"model": "tagger", "inputs": [{"words": ["A", "cat"]}]}),
    ("predict", {"model": "answers", "inputs": [{"question": "who", "context": "A cat."}]}),
    ("predict", {"model": "choice", "inputs": [{"context": "A", "choices": ["b", "c"]}]}),
    ("predict", {"model": "bert", "task": "fill-mask", "inputs": ["A <mask>."]}),
]
ODD = [
    None,
    True,
    -1,
    0,
    2,
    10**30,
    10**400,
    1e-300,
    1e300,
    float("nan"),
    "",
    " ",
    "\0",
    "\ud800",
    "²",
    "x" * 300,
]
ODD += [[], [[]], [None], [""], [0], [[1, "a"]], {}, {"": {}}, {"text": []}, {"data": [0]}]
FIELDS = """n seed top_k top_p lenpen unkpen min_len max_len_a no_repeat_ngram stop_when sampling
top_n label dimensions pooling nbest doc_stride null_threshold max_positions text_column layers
context text words id"""


def damaged(value, rng):
    """With one part replaced, or one more field."""
    if isinstance(value, dict) and rng.random() < 0.95:
        name = rng.choice([*value] if rng.random() < 0.7 else FIELDS.split())
        return value | {name: damaged(value.get(name), rng)}
    if isinstance(value, list) and rng.random() < 0.8:
        return [*value[1:], damaged(value[0], rng)]
    return rng.choice(ODD)


def misbehave(server, number, share):
    """Sends a request, which is malformed or abandoned with this chance. True if all is well."""
    rng = random.Random(number)
    route, body = rng.choice(SOUND)
    if rng.random() >= share:
        return server.ask(f"/v1/{route}", body)[0] == 200 or "a sound request failed"
    content = json.dumps(damaged(body, rng)).encode()
    if (way := rng.randrange(8)) < 6:
        broken = [content[: len(content) // 2], b"\xff" + content, b"[" * 9000]
        status, answer = server.ask(f"/v1/{route}", content if way else rng.choice(broken))
        return status == 200 or (status in (400, 404) and "message" in answer["error"]) or content
    with server.connect() as connection:
        promised = {"Content-Length": "9999"} if way == 6 else {}
        server.send(connection, f"/v1/{route}", body, JSON | promised)
    return True


def assert_withstands(server, numbers, share):
    with ThreadPoolExecutor(8) as clients:
        assert set(clients.map(lambda n: misbehave(server, n, share), numbers)) == {True}, (
            server.log
        )
    eventually(lambda: not in_flight(server))
    assert not server.metric("lmkit_requests_total", status="500")
    assert "failed with" not in server.log


def test_malformed_and_abandoned_requests_harm_nobody(server):
    assert_withstands(server, range(1500), 0.8)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the process' memory")
def test_memory_does_not_grow_over_10000_requests(server):
    assert_withstands(server, range(3000), 0.1)
    before = server.metric("process_resident_memory_bytes")
    assert_withstands(server, range(3000, 13_000), 0.1)
    after = server.metric("process_resident_memory_bytes")
    print(f"{before / 1e6:.1f} MB, then {after / 1e6:.1f} MB")
    assert after < 1.01 * before
