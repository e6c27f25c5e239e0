"""Whatever happens around a request, it gets what it gets alone."""

import random
import signal
from dataclasses import replace

import numpy as np
import pytest

import lmkit
from lmkit.data.examples import Sequence
from lmkit.generation.config import GenerationConfig
from lmkit.generation.decoder import Decoder
from lmkit.generation.kv_cache import KvCache
from lmkit.generation.prompt_lookup import propose_draft_tokens
from lmkit.generation.requests import Request
from lmkit.generation.running_batch import RunningBatch
from tests.peers import VOCABULARY, random_peer, set_generation
from tests.support import set_cpu_traits

ENDS = [2, 5, 6, 7]
WAYS = [
    {},
    {"no_repeat_ngram": 2},
    {"repetition_penalty": 1.5},
    {"beam": 2, "lenpen": 2.0, "stop_when": "hopeless"},
    {"beam": 5, "nbest": 3, "no_repeat_ngram": 3},
    {"sampling": True, "nbest": 2, "seed": 4, "temperature": 0.6},
    {"sampling": True, "nbest": 2, "seed": 5, "temperature": 1.4},
    {"sampling": True, "top_k": 9, "top_p": 0.8},
    {"sampling": True, "top_k": 9, "top_p": 0.3},
]


@pytest.fixture(scope="module", params=["bart", "gpt2", "t5"])
def folder(request, tmp_path_factory):
    random_peer(request.param, path := tmp_path_factory.mktemp(request.param), spread=0.1)
    set_generation(
        path, {"eos_token_id": ENDS, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
    )
    return path


class Setting:
    def __init__(self, folder, **options):
        self.model = lmkit.load(folder, **options)
        self.engine = self.model.engine
        self.scheduler = self.engine.scheduler

    @property
    def allocator(self):
        return self.scheduler._batch.allocator

    def request(self, ids, number=0, **options):
        config = self.model.generation_config(options)
        return self.model.generation([ids], config, first_number=number).requests[0]

    def drawn(self, count, ways=WAYS):
        rng, requests = random.Random(0), []
        for number in range(count):
            ids = rng.choices(range(8, VOCABULARY), k=rng.randint(1, 25))
            lengths = {"min_len": rng.choice([0, 3]), "max_len": rng.randint(3, 30)}
            requests.append(self.request(ids, number, **rng.choice(ways), **lengths))
        return requests

    def alone(self, requests):
        for request in requests:
            self.engine.generate([request])
        return requests


def assert_same(found, expected, tolerance=0.0):
    assert [(x.tokens, x.cut) for x in found.outputs] == [
        (x.tokens, x.cut) for x in expected.outputs
    ]
    for ours, theirs in zip(found.outputs, expected.outputs, strict=True):
        assert ours.log_probs == pytest.approx(theirs.log_probs, rel=0, abs=tolerance)


def rounding(folder):
    """The native kernels round a row alike in any company, but torch reads T5's sources."""
    return 1e-5 if folder.name.startswith("t5") else 0.0


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.mark.parametrize(("build", "steps"), [("native", 1), ("native", 4), ("torch", 1)])
def test_requests_join_leave_and_are_cancelled_at_random(
    folder, build, steps, kernels, monkeypatch
):
    kernels(build)
    expected = (first := Setting(folder)).alone(first.drawn(40))
    set_cpu_traits(monkeypatch, cached_tokens=300, steps_between_syncs=steps, tokens_per_pass=40)
    setting, rng = Setting(folder), random.Random(1)
    requests, cancelled, streamed, most = setting.drawn(40), set(), {}, 0
    coming = rng.sample(requests, len(requests))
    while not all(each.is_done for each in requests):
        setting.scheduler.submit(*(coming.pop() for _ in coming[: rng.choice([0, 0, 1, 5])]))
        if rng.random() < 0.05 * steps and (
            running := [x for x in requests if x.steps and not x.is_done]
        ):
            victim = rng.choice(running)
            victim.cancel()
            cancelled.add(victim)
        setting.scheduler.advance()
        most = max(most, len(setting.scheduler._batch._groups))
        for request in requests:
            before, streamed[request] = streamed.get(request, []), request.settled().tokens
            assert streamed[request][: len(before)] == before
    setting.scheduler.advance()
    assert cancelled
    assert most > 2
    assert not setting.allocator.used
    assert setting.allocator.size <= 300
    for found, alone in zip(requests, expected, strict=True):
        if found in cancelled:
            assert not found.outputs
        else:
            assert_same(found, alone, rounding(folder) if build == "native" else 1e-4)


def test_a_request_that_gives_way_starts_again_and_a_large_one_runs_alone(folder, monkeypatch):
    def long_ones(setting):
        return [setting.request([9 + n], n, **way, max_len=40) for n, way in enumerate(WAYS * 2)]

    expected = (first := Setting(folder)).alone(long_ones(first))
    set_cpu_traits(monkeypatch, cached_tokens=60)
    monkeypatch.setattr("lmkit.generation.scheduler._USUAL_STEPS", 1)
    requests = long_ones(setting := Setting(folder))
    restarts = counting(monkeypatch, Request, "restart")
    setting.engine.generate(requests)
    assert restarts
    assert setting.allocator.size > 60
    for found, alone in zip(requests, expected, strict=True):
        assert_same(found, alone, 1e-4)


def test_a_newcomer_takes_the_place_of_one_that_ends(folder, monkeypatch):
    setting, steps = Setting(folder, batch_size=2), counting(monkeypatch, RunningBatch, "advance")
    requests = [setting.request([9], beam=2, min_len=n, max_len=n) for n in (29, 9, 9, 9)]
    setting.engine.generate(requests)
    assert len(steps) == 30


def test_the_cache_keeps_to_its_budget_and_stays_in_place(folder, monkeypatch):
    setting, growths = Setting(folder, cache_memory=2e-4), counting(monkeypatch, KvCache, "grow")
    setting.engine.generate(setting.drawn(60))
    ((cache, size, _),) = growths
    assert 1.9e5 < size * cache.bytes_per_entry <= 2e5


def test_an_output_settles_in_pieces_and_cancelling_frees_its_place(folder):
    setting = Setting(folder)
    for options in ({}, {"beam": 3}):
        request, starts = setting.request([9, 10], min_len=20, max_len=20, **options), []
        setting.scheduler.submit(request)
        while setting.scheduler.advance():
            starts.append(request.settled())
        assert all(each == request.outputs[0].start(len(each.tokens)) for each in starts)
        assert options or len({len(each.tokens) for each in starts}) > 2
    setting.scheduler.submit(request := setting.request([9, 10], min_len=20))
    setting.scheduler.advance()
    assert setting.allocator.used
    request.cancel()
    setting.scheduler.advance()
    assert not setting.allocator.used
    assert setting.scheduler.is_idle


def test_a_long_list_takes_turns_with_a_later_request(folder):
    setting = Setting(folder, batch_size=2)
    *many, late = (setting.request([9], min_len=3, max_len=3) for _ in range(41))
    setting.scheduler.submit(*many)
    setting.scheduler.advance()
    setting.engine.generate([late])
    assert sum(each.is_done for each in many) <= 5


def test_a_bad_request_harms_no_other(folder):
    expected = (setting := Setting(folder)).alone(setting.drawn(8))
    requests, bad = setting.drawn(8), setting.request([9])
    bad.prompt = replace(bad.prompt, ids=np.array([10 * VOCABULARY]))
    setting.scheduler.submit(*requests[:3], bad)
    setting.engine.generate(requests[3:])
    while not all(each.is_done for each in (*requests, bad)):
        setting.scheduler.advance()
    assert isinstance(bad.error, IndexError)
    for found, alone in zip(requests, expected, strict=True):
        assert_same(found, alone, 1e-4)


def test_a_cache_that_does_not_fit_is_made_smaller(folder, monkeypatch):
    def requests(setting):
        return [setting.request([9 + n], beam=2, max_len=8) for n in range(16)]

    expected, grow = (first := Setting(folder)).alone(requests(first)), KvCache.grow
    monkeypatch.setattr(
        KvCache, "grow", lambda x, size, top: grow(x, size if size < 100 else 1 << 40, top)
    )
    (setting := Setting(folder)).engine.generate(found := requests(setting))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair, 1e-4)


def test_a_source_with_its_own_vocabulary_gives_no_draft_tokens():
    prompt = Sequence(np.array([2]), source=np.array([2, 900, 901]))
    request = Request(prompt, GenerationConfig(), 0, 64)
    assert propose_draft_tokens(request, 5, from_source=True).tolist() == [900, 901]
    assert not propose_draft_tokens(request, 5, from_source=False).size


def test_an_interruption_leaves_the_scheduler_usable(folder, monkeypatch):
    expected = (setting := Setting(folder)).alone(setting.drawn(4))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Request, "advance", lambda *_: signal.default_int_handler(signal.SIGINT, None)
        )
        setting.engine.generate(setting.drawn(9))
    for found, alone in zip(setting.alone(setting.drawn(4)), expected, strict=True):
        assert_same(found, alone, 1e-4)
    assert not setting.allocator.used


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("together", [1, 3])
def test_prompt_lookup_saves_steps_and_changes_nothing(
    folder, precision, together, kernels, monkeypatch
):
    kernels("native")
    steps, results = counting(monkeypatch, Decoder, "step"), []
    for rows in (1, 6):
        monkeypatch.setattr("lmkit.engine.engine.FREE_ROWS", rows)
        setting = Setting(folder, batch_size=together, precision=precision)
        steps.clear()
        for way in ({}, {"no_repeat_ngram": 5}, {"repetition_penalty": 1.01}):
            setting.engine.generate(requests := setting.drawn(8, [way]))
            results.append((len(steps), requests))
        assert not setting.allocator.used
    for (plain, expected), (fewer, found) in zip(results[:3], results[3:], strict=True):
        assert fewer < plain
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, rounding(folder))


def test_a_caller_that_fills_the_batch_gives_way_to_another(folder):
    def long_ones(setting):
        return [setting.request([9 + n], n, min_len=20, max_len=20) for n in range(4)]

    expected = (setting := Setting(folder, batch_size=4)).alone(long_ones(setting))
    setting.scheduler.submit(*(requests := long_ones(setting)))
    assert setting.scheduler.advance() == 4
    setting.engine.generate([setting.request([9], max_len=2)])
    assert not any(each.is_done for each in requests)
    while count := setting.scheduler.advance():
        assert count <= 4
    for found, alone in zip(requests, expected, strict=True):
        assert_same(found, alone, 1e-4)
