"""Callers that share passes through an encoder."""

import numpy as np
import pytest

from lmkit.data.examples import Example, Examples, Sequence
from lmkit.inference.passes import PassQueue, Reading
from lmkit.loading.runner import Runner
from lmkit.options import UserOptions


def first_states(model, states, batch):
    return states[batch.read_rows]


def examples(count, token=9):
    rows = [np.arange(token, token + 2 + number % 7) for number in range(count)]
    return Examples.of([Example([Sequence(ids)]) for ids in rows])


def reading(*arguments):
    return Reading(examples(*arguments), first_states, (), "states", 1 << 20)


@pytest.fixture
def engine(classifier):
    return Runner(UserOptions({"model": classifier, "max_tokens": 60})).build_engine()


def test_callers_share_a_pass_and_a_bad_one_fails_alone(engine):
    queue = PassQueue(engine)
    queue.submit(first := reading(3), bad := reading(1, 10_000), last := reading(2, 20))
    assert (queue.length, queue.advance(), queue.is_idle) == (6, 6, True)
    assert isinstance(bad.error, IndexError)
    queue.submit(again := reading(3), other := reading(2, 20))
    assert queue.advance() == 5
    for readings, alone in (((first, again), examples(3)), ((last, other), examples(2, 20))):
        for each in readings:
            np.testing.assert_allclose(each.outputs, engine.outputs(alone, first_states), atol=1e-5)


def test_a_long_reading_takes_turns_with_a_short_one_and_can_be_cancelled(engine):
    queue = PassQueue(engine)
    queue.submit(long := reading(100), cancelled := reading(100), short := reading(2))
    cancelled.cancel()
    counts = [queue.advance(), queue.advance()]
    assert (short.is_done, long.is_done) == (True, False)
    while not queue.is_idle:
        counts.append(queue.advance())
    assert sum(counts) == 102
    np.testing.assert_allclose(long.outputs, engine.outputs(examples(100), first_states), atol=1e-5)
