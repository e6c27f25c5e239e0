import io
import pickle
import random

import pytest
import sentencepiece

from lmkit import LmkitError
from lmkit.checkpoints.loading import load_tokenizer
from lmkit.tokenization import vocabulary
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.tokenization.vocabulary import VocabularyOptions, from_sentencepiece, train_tokenizer
from lmkit.tokenization.word_cache import encodes_words_apart, with_word_cache
from tests.support import sentences

KINDS = ["unigram", "bpe", "wordpiece", "byte-bpe"]
TEXTS = [*sentences(300), "<s> </s> <mask> <0x41> [SEP] [MASK] <unk>"]


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(kind):
    return train_tokenizer(TEXTS, VocabularyOptions(kind))


def test_text_comes_back(tokenizer, kind):
    texts = sentences(20, seed=5) + ["Zoë saw 東京 🙂"] * (kind != "wordpiece")
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts)] == texts


def test_spellings_of_special_tokens_stay_text(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    for copy in (tokenizer, Tokenizer.load(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        (ids,) = copy.encode(TEXTS[-1:])
        assert not set(ids) & set(copy.ids.values())
        assert copy.decode(ids).replace(" ", "") == TEXTS[-1].replace(" ", "")


def assert_has_the_librarys_ids(tokenizer):
    rng, parts = random.Random(0), [*"     \n\t\r\0\x1c\x85\xa0\u3000\u200b\u0301▁<.,'é東ş1", "'s"]
    parts += ["hen", "The", "greets", "[SEP]", "<s>", "<unk>"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(40))) for _ in range(3000)]
    expected = tokenizer.backend.encode_batch(texts, add_special_tokens=False)
    assert with_word_cache(tokenizer).encode(texts) == [each.ids for each in expected]


def test_the_word_cache_changes_no_id(tokenizer, monkeypatch):
    monkeypatch.setattr("lmkit.tokenization.word_cache._MOST_WORDS", 500)
    assert encodes_words_apart(tokenizer.backend)
    assert_has_the_librarys_ids(tokenizer)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "by_words"),
    [
        ("facebook/bart-base", True),
        ("google-bert/bert-base-uncased", True),
        ("google/flan-t5-small", False),
    ],
)
def test_nor_does_it_with_a_published_tokenizer(name, by_words, hub):
    tokenizer = load_tokenizer(hub(name))
    assert encodes_words_apart(tokenizer.backend) == by_words
    assert_has_the_librarys_ids(tokenizer)


def test_training_is_repeatable(tokenizer, kind):
    assert train_tokenizer(TEXTS, VocabularyOptions(kind)).fingerprint == tokenizer.fingerprint


def test_fingerprint_ignores_added_roles_and_sees_other_text(tokenizer, kind, tmp_path):
    tokenizer.save(tmp_path)
    grown = Tokenizer.load(tmp_path)
    grown.add_role("extract")
    assert grown.fingerprint == tokenizer.fingerprint
    assert train_tokenizer(TEXTS[:5], VocabularyOptions(kind)).fingerprint != tokenizer.fingerprint


def test_word_starts(tokenizer):
    (ids,) = tokenizer.encode([" The hendog greets foxelk"])
    assert len(ids) > 4
    assert tokenizer.word_starts[ids].sum() == 4


def test_vocabulary_too_small_for_the_alphabet(kind):
    with pytest.raises(LmkitError, match="--vocab-size 10 cannot hold"):
        train_tokenizer(TEXTS, VocabularyOptions(kind, 10))


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_converted_model_encodes_as_sentencepiece_does(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(300)),
        model_writer=model,
        model_type=kind,
        vocab_size=55,
        minloglevel=2,
    )
    theirs, texts = (
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
        sentences(50, 3),
    )
    ours = from_sentencepiece(theirs, kind, with_bytes=False)
    assert [each.ids for each in ours.encode_batch(texts)] == theirs.encode(texts)


def test_sample_is_bounded_and_covers_the_whole_corpus(monkeypatch):
    monkeypatch.setattr(vocabulary, "_SAMPLE_CHARACTERS", 5000)
    numbers = list(map(int, vocabulary._sample(f"{n:05}" for n in range(50_000))))
    assert 900 <= len(numbers) <= 1250
    assert sum(numbers) / len(numbers) == pytest.approx(25_000, rel=0.06)
