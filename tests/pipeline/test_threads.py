"""A loaded model is read-only, so threads with different settings can share it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError
from functools import partial
from operator import methodcaller

import numpy as np
import pytest

import lmkit
from lmkit import progress
from lmkit.checkpoints.loading import load_bundle
from lmkit.kernels.cpu.packed_linear import has_int8
from tests.support import sentences

TEXTS = sentences(5, seed=3)
SEARCHES = [
    {},
    {"beam": 4, "nbest": 2, "no_repeat_ngram": 2},
    {"sampling": True, "seed": 7},
    {"sampling": True, "seed": 8, "top_k": 3, "nbest": 2},
]
GENERATING = [methodcaller("generate", TEXTS, max_len=9, **each) for each in SEARCHES]
ANY_MODEL = [
    methodcaller("predict", TEXTS, "features", layers="0,1"),
    methodcaller("predict", TEXTS, "features"),
    methodcaller("predict", TEXTS, "embedding", pooling="max"),
]
CALLS = {
    "gpt": [*GENERATING, *ANY_MODEL, methodcaller("score", TEXTS)],
    "bart": [*GENERATING, *ANY_MODEL, methodcaller("score", TEXTS, TEXTS[::-1])],
    "bert": [
        *ANY_MODEL,
        *(methodcaller("predict", "The <mask> cat.", "fill-mask", top_k=k) for k in range(1, 6)),
    ],
}


def in_eight_threads(model, calls):
    together = threading.Barrier(8)

    def started_together(call):
        together.wait()
        return call(model)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(started_together, calls))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("family", CALLS)
def test_eight_threads_get_what_each_gets_alone(family, precision, pretrained):
    if precision == "int8" and not has_int8():
        pytest.skip("this torch has no int8 kernel")
    load, calls = partial(lmkit.load, pretrained(family), precision=precision), CALLS[family]
    alone = [call(load()) for call in calls]
    assert len({repr(each) for each in alone}) == 8
    for _ in range(3):
        np.testing.assert_equal(in_eight_threads(load(), calls), alone)


def test_one_thread_holds_back_no_notice_of_another(monkeypatch):
    heard = []
    monkeypatch.setattr(progress.log, "callHandlers", lambda record: heard.append(record.msg))
    with progress.quiet(), ThreadPoolExecutor(1) as pool:
        progress.log.warning("mine")
        pool.submit(progress.log.warning, "another's").result()
    progress.log.warning("afterwards")
    assert heard == ["another's", "afterwards"]


def test_a_loaded_bundle_cannot_be_changed(pretrained):
    bundle = load_bundle(str(pretrained("gpt")))
    with pytest.raises(FrozenInstanceError):
        bundle.model = None
