from itertools import pairwise

import numpy as np
import pytest

from lmkit import LmkitError
from lmkit.data import chunks
from lmkit.data.batching import BatchSize, Epoch, count_updates
from lmkit.data.chunks import Corpus, Stream
from lmkit.data.sentence_pairs import draw_pair
from lmkit.data.store import DataFolder, Ragged, write_manifest, write_split


def random_corpus(seed, sentences=200, opening=0.1, longest=25):
    """Each token is its own position plus 1."""
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.integers(0, longest, sentences)])
    opens = rng.random(sentences) < opening
    opens[0] = True
    return Corpus({"text": Ragged(np.arange(offsets[-1]) + 1, offsets), "opens_document": opens})


@pytest.mark.parametrize("seed", range(5))
def test_columns_come_back_however_they_were_divided(seed, corpus, tmp_path):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(60_000, size=rng.integers(5)).tolist() for _ in range(40)]
    texts = ["é東" * len(row) for row in rows]
    blocks = [
        {
            "ids": Ragged.of(rows[a:b], "<u2"),
            "text": Ragged.of_texts(texts[a:b]),
            "n": np.arange(a, b),
        }
        for a, b in pairwise([0, *sorted(set(rng.integers(1, 40, 4))), 40])
    ]
    entry = write_split(tmp_path, "train", blocks)
    write_manifest(tmp_path, "text", DataFolder(corpus).tokenizer, {"train": entry})
    columns = DataFolder(tmp_path).open("train")
    assert [columns["ids"][i].tolist() for i in range(40)] == rows
    assert columns["text"].texts() == texts
    assert columns["n"].tolist() == list(range(40))
    (tmp_path / "train.ids.bin").write_bytes(b"")
    with pytest.raises(LmkitError, match=r"train\.ids\.bin is missing or cut short"):
        DataFolder(tmp_path).open("train")


@pytest.mark.parametrize("seed", range(10))
def test_chunks_are_the_greedy_packing_of_whole_sentences(seed):
    corpus, limit = random_corpus(seed), 20
    expected, start = [0], 0
    while start < len(corpus.tokens):
        reach = min(start + limit, corpus.document_at(start)[1])
        start = max((end for end in corpus.sentences if start < end <= reach), default=reach)
        expected.append(start)
    assert corpus.chunks(limit).tolist() == expected


def test_a_long_document_is_covered_once(monkeypatch):
    monkeypatch.setattr(chunks, "_SENTENCES_PER_RUN", 16)
    corpus = random_corpus(0, opening=0)
    edges = corpus.chunks(60)
    assert (edges[0], edges[-1]) == (0, len(corpus.tokens))
    assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= 60
    assert np.isin(edges, corpus.sentences).all()


@pytest.mark.parametrize("size", [1, 7, 64])
def test_stream_puts_a_separator_around_documents(size):
    corpus = random_corpus(0)
    stream = Stream(corpus, 0)
    read = np.concatenate([stream.window(s, s + size) for s in range(0, len(stream), size)])
    documents = [corpus.text(a, b).tolist() for a, b in pairwise(corpus.documents)]
    assert read.tolist() == [0, *(token for each in documents for token in (*each, 0))]


@pytest.mark.parametrize("kind", ["nsp", "sop"])
@pytest.mark.parametrize(
    "opening", [0.0, 0.1, 1.0], ids=["one document", "many", "one sentence each"]
)
def test_pairs_are_balanced_and_correctly_labelled(kind, opening):
    corpus, rng = random_corpus(1, 4000, opening), np.random.default_rng(0)
    labels, lengths = [], {0: [], 1: []}
    for start, end in pairwise(corpus.chunks(61).tolist()):
        (a, a_end), (b, b_end), label = draw_pair(corpus, start, end, 61, kind, rng)
        assert a_end - a + b_end - b <= 61
        assert (b == a_end) == (label == 0) or opening == 1.0
        if label == 1 and kind == "sop":
            assert b_end == a
        elif label == 1 and opening:
            assert corpus.document_at(a) != corpus.document_at(b)
        labels.append(label)
        lengths[label].append(a_end - a + b_end - b)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.05)
    assert np.mean(lengths[0]) == pytest.approx(np.mean(lengths[1]), rel=0.2)


@pytest.mark.parametrize(
    "limits",
    [BatchSize(7, None, 3), BatchSize(None, 100, 2), BatchSize(4, 90), BatchSize(32, None, 1, 200)],
)
def test_an_epoch_uses_each_example_once_within_the_limits(limits):
    sizes = np.random.default_rng(0).integers(1, 60, 301)
    epoch, updates, position = Epoch(sizes, limits, 1, 1), [], 0
    while position < len(sizes):
        updates.append(epoch.update_at(position, workers=2))
        position += sum(map(len, updates[-1]))
    batches = [batch for update in updates for batch in update]
    assert sorted(np.concatenate(batches)) == list(range(301))
    assert max(map(len, batches)) <= (limits.examples or 301)
    assert max(sizes[batch].sum() for batch in batches) <= (
        limits.tokens or 60 + (limits.micro_batch_tokens or 1000)
    )
    assert len(updates) == count_updates(sizes, limits, 1, 1)
    assert Epoch(sizes, limits, 1, 2).update_at(0, 2)[0].tolist() != batches[0].tolist()
