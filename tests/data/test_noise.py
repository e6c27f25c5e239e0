"""Seeded properties of each noise."""

from collections import Counter

import numpy as np
import pytest

from lmkit.data.masking import choose_for_masking, substitutes
from lmkit.data.noise import MASK, NEW, NoisedText, _budget, span_lengths
from lmkit.registry import noises
from lmkit.tasks.pretraining.denoising import DenoisingOptions

SEEDS = range(200)


def rng(seed):
    return np.random.default_rng(seed)


def noised(kinds, length, seed, share=0.3, starts=None, breaks=()):
    starts = np.ones(length, bool) if starts is None else starts
    text, draw = NoisedText.clean(np.arange(length), starts, np.array(breaks, int)), rng(seed)
    for kind in kinds.split():
        text = noises[kind](DenoisingOptions(mask_prob=share))(text, draw)
    assert (text.ids == np.where(text.origins == NEW, MASK, text.origins)).all()
    return text


def kept(text):
    return text.origins[text.origins != NEW]


def test_masking_hides_exactly_its_share_in_place():
    for seed in SEEDS:
        origins = noised("mask", 50, seed).origins
        assert (origins == NEW).sum() == 15
        assert ((origins == np.arange(50)) | (origins == NEW)).all()


def test_deletion_leaves_no_trace_and_favours_no_position():
    counts = np.zeros(51)
    for seed in range(2000):
        origins = noised("delete", 51, seed).origins
        assert len(origins) == 51 - 16
        assert origins.min() >= 0
        assert (np.diff(origins) > 0).all()
        counts[origins] += 1
    assert counts / 2000 == pytest.approx(35 / 51, abs=0.04)


def test_infilling_has_the_statistics_of_the_authors_code():
    results = [noised("infill", 510, seed) for seed in SEEDS]
    assert np.mean([1 - len(kept(each)) / 510 for each in results]) == pytest.approx(
        0.268, abs=0.006
    )
    assert np.mean([len(each.origins) - len(kept(each)) for each in results]) == pytest.approx(
        43, abs=1.5
    )


def test_infilling_marks_every_gap_and_inserts_for_empty_spans():
    insertions = 0
    for seed in SEEDS:
        origins = noised("infill", 60, seed).origins
        neighbours = (origins[1:] >= 0) & (origins[:-1] >= 0)
        assert (np.diff(origins)[neighbours] == 1).all()
        assert 1 <= 60 - (origins >= 0).sum() <= 18
        around = (origins[1:-1] == NEW) & (origins[:-2] >= 0) & (origins[2:] == origins[:-2] + 1)
        insertions += around.sum()
    assert insertions > 20


@pytest.mark.parametrize("mean", [0.5, 3.0, 3.5])
def test_span_lengths_are_poisson_and_spend_the_budget(mean):
    lengths = span_lengths(100_000, mean, rng(0))
    assert lengths.sum() == 100_000
    assert (lengths.mean(), lengths.var()) == pytest.approx((mean, mean), rel=0.03)
    assert (lengths == 0).mean() == pytest.approx(np.exp(-mean), rel=0.1)


@pytest.mark.parametrize("kind", ["mask", "delete", "infill"])
def test_words_go_whole(kind):
    for seed in SEEDS:
        starts = rng(seed).random(40) < 0.5
        words = starts.cumsum()
        survivors = kept(noised(kind, 40, seed, starts=starts))
        assert len(survivors) < 40
        assert np.isin(words, words[survivors]).sum() == len(survivors)


def test_permutation_draws_every_order_of_whole_sentences_equally():
    breaks = np.array([2, 3])
    orders = Counter(tuple(noised("permute", 6, s, breaks=breaks).origins) for s in range(3000))
    assert all("01" in (text := "".join(map(str, order))) and "345" in text for order in orders)
    assert list(orders.values()) == pytest.approx([500] * 6, abs=70)


def test_rotation_starts_at_any_token_and_keeps_the_order():
    firsts = Counter()
    for seed in range(2000):
        origins = noised("rotate", 5, seed).origins
        assert (origins == (origins[0] + np.arange(5)) % 5).all()
        firsts[origins[0]] += 1
    assert list(firsts.values()) == pytest.approx([400] * 5, abs=60)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("length", [1, 2, 9])
def test_all_noises_combine_even_on_the_shortest_texts(share, length):
    for seed in range(30):
        survivors = kept(noised("delete infill mask rotate permute", length, seed, share))
        assert len(set(survivors)) == len(survivors)
        assert (len(survivors) == length) == (share == 0)


def test_bert_chooses_whole_words_within_its_budget():
    for seed in SEEDS:
        starts = rng(seed).random(60) < 0.6
        words, candidates = starts.cumsum(), np.arange(60)
        chosen = choose_for_masking(candidates, 9, starts, rng(seed))
        assert 8 <= len(set(chosen)) == len(chosen) <= 9
        assert np.isin(words, words[chosen]).sum() == len(chosen)


def test_bert_substitutes_80_10_10():
    shown = substitutes(np.full(50_000, 5), 4, np.arange(6, 1000), 0.1, 0.1, rng(0))
    shares = [(shown == 4).mean(), (shown == 5).mean(), (shown > 5).mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.006)


def test_albert_hides_runs_of_whole_words_and_the_shorter_more_often():
    runs = Counter()
    for seed in SEEDS:
        chosen = np.sort(
            choose_for_masking(np.arange(6000), 60, np.arange(6000) % 2 == 0, rng(seed), 3)
        )
        assert len(set(chosen)) == 60
        assert (chosen[::2] + 1 == chosen[1::2]).all()
        runs.update(
            len(run) // 2 for run in np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1)
        )
    shares = [runs[words] / runs.total() for words in (1, 2, 3)]
    assert shares == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)


def test_a_share_that_is_a_whole_number_is_not_rounded_up():
    assert [_budget(0.07, count) for count in (100, 101)] == [7, 8]
