import itertools

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from lmkit.tasks.common.answer_spans import (
    Window,
    best_threshold,
    log_totals,
    ranked_spans,
    window_count,
)
from lmkit.tasks.common.lengths import truncate_pair


def test_windows_just_reach_the_end():
    lengths = np.arange(1, 200)
    counts = window_count(lengths, np.full(199, 30), 7)
    assert ((counts - 1) * 7 + 30 >= lengths).all()
    assert (((counts - 2) * 7 + 30 < lengths) | (counts == 1)).all()


def test_a_span_starts_only_in_its_max_context_window_and_is_not_too_long():
    first, second = np.zeros((8, 2)), np.zeros((8, 2))
    first[7] = 9
    second[3, 0], second[4, 1], second[7, 1] = 2, 2, 5
    assert ranked_spans([Window(0, first), Window(4, second)], longest=2)[0] == (5, 10, 11)
    assert ranked_spans([Window(0, first[:5]), Window(4, second)], longest=5)[0] == (7, 7, 11)


@pytest.mark.parametrize("seed", range(10))
def test_threshold_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    margins, answered, silent = (
        rng.integers(-5, 5, 30).astype(float),
        rng.random(30),
        rng.random(30),
    )

    def total(threshold):
        return np.where(margins > threshold, silent, answered).sum()

    assert total(best_threshold(margins, answered, silent)) == pytest.approx(
        max(map(total, range(-6, 6)))
    )


def test_a_token_in_several_windows_counts_once_in_the_probabilities():
    logits = np.random.default_rng(0).standard_normal((14, 2))
    windows = [Window(start, logits[start : start + 8]) for start in (0, 3, 6)]
    np.testing.assert_allclose(log_totals(windows), np.log(np.exp(logits).sum(0)))


def test_pairs_are_cut_as_the_tokenizers_library_cuts_them():
    theirs = Tokenizer(models.WordLevel({"a": 0}))
    for first, second, room in itertools.product(range(1, 12), range(1, 12), range(2, 12)):
        theirs.enable_truncation(room)
        owners = theirs.encode(["a"] * first, ["a"] * second, is_pretokenized=True).sequence_ids
        assert truncate_pair(first, second, room) == (owners.count(0), owners.count(1))
