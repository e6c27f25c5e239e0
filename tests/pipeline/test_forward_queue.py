"""Callers that share passes through an encoder."""

import numpy as np
import pytest

import lmkit
from lmkit.data.examples import Example, Examples, Sequence
from lmkit.engine.forward_queue import ForwardJob


def first_states(model, states, batch):
    return states[batch.pooled_rows]


def examples(count, token=9):
    rows = [np.arange(token, token + 2 + number % 7) for number in range(count)]
    return Examples.of([Example([Sequence(ids)]) for ids in rows])


def job(count, token=9):
    return ForwardJob(examples(count, token), np.arange(count), first_states, ())


@pytest.fixture
def engine(classifier):
    return lmkit.load(classifier, max_tokens=60).engine


def test_callers_share_a_pass_and_a_bad_one_fails_alone(engine):
    queue = engine.forward_queue
    queue.submit(first := job(3), bad := job(1, 10_000), last := job(2, 20))
    assert (queue.length, queue.advance(), queue.is_idle) == (6, 6, True)
    assert isinstance(bad.error, IndexError)
    queue.submit(again := job(3), other := job(2, 20))
    assert queue.advance() == 5
    for jobs, alone in (((first, again), examples(3)), ((last, other), examples(2, 20))):
        for each in jobs:
            np.testing.assert_allclose(each.outputs, engine.outputs(alone, first_states), atol=1e-5)


def test_a_pass_keeps_to_its_limit_and_leaves_out_a_cancelled_job(engine):
    queue = engine.forward_queue
    queue.submit(large := job(10), cancelled := job(1), later := job(10), small := job(2))
    cancelled.cancel()
    assert queue.advance() == 12
    assert [each.is_done for each in (large, small, later)] == [True, True, False]
    assert (queue.advance(), queue.is_idle, cancelled.outputs) == (10, True, [])


def test_a_long_input_lets_another_caller_in_after_one_pass(engine):
    done_at, short = [], job(2)

    def read(*given):
        done_at.append(short.is_done)
        if len(done_at) == 1:
            engine.forward_queue.submit(short)
        return first_states(*given)

    assert len(engine.outputs(examples(100), read)) == 100
    assert done_at[2:] == [True] * (len(done_at) - 2) != []
