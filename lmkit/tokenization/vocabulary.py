"""Trains a tokenizer on a sample of the user's text."""

import io
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from lmkit.errors import LmkitError
from lmkit.options import option
from lmkit.progress import log
from lmkit.tokenization.tokenizer import SPELLINGS, Tokenizer

ROLES = {role: SPELLINGS[role] for role in ("bos", "pad", "eos", "unk", "mask")}
_BERT_ROLES = {"pad": "[PAD]", "unk": "[UNK]", "bos": "[CLS]", "eos": "[SEP]", "mask": "[MASK]"}
_USUAL_SIZE = 32000
_SAMPLE_CHARACTERS = 32_000_000
_LONGEST_TEXT = 4000
# Below this size, 256 byte tokens would crowd out the words.
_SIZE_FOR_BYTES = 1000
# sentencepiece's sums depend on the number of threads, so it must not follow the machine.
_THREADS = 8
_CEDILLAS, _COMMAS = "şţŞŢ", "șțȘȚ"


@dataclass(frozen=True)
class VocabularyOptions:
    """Tokenizer"""

    tokenizer_type: Literal["unigram", "bpe", "wordpiece", "byte-bpe"] = option(
        "unigram", "Kind of tokenizer to train. The first two are sentencepiece's."
    )
    vocab_size: int | None = option(
        None, "Default: 32000, and less for a small corpus.", minimum=8, maximum=1 << 20
    )
    romanian_letters: bool | None = option(
        None, "Read ş and ţ as ș and ț. Default: if the text has Romanian in it."
    )


def train_tokenizer(texts: Iterable[str], options: VocabularyOptions) -> Tokenizer:
    sample = _sample(texts)
    characters = sum(map(len, sample))
    if not characters:
        raise LmkitError("the training files hold no text")
    fitting = max(_SIZE_FOR_BYTES, int(round(4 * math.sqrt(characters), -3)))
    size = options.vocab_size or (fitting if characters < _SAMPLE_CHARACTERS // 2 else _USUAL_SIZE)
    log.info("training a %s tokenizer on %s characters", options.tokenizer_type, f"{characters:,}")
    romanian = options.romanian_letters
    if romanian is None and (romanian := _has_romanian(sample, characters)):
        log.warning(
            "the tokenizer reads ş and ţ as ș and ț; --no-romanian-letters keeps them apart"
        )
    spelling = [normalizers.NFC(), *map(normalizers.Replace, _CEDILLAS, _COMMAS)]
    if romanian:
        sample = list(map(normalizers.Sequence(spelling).normalize_str, sample))
    if options.tokenizer_type == "wordpiece":
        tokenizer = _wordpiece(sample, size)
    elif options.tokenizer_type == "byte-bpe":
        tokenizer = _byte_bpe(sample, size)
    else:
        tokenizer = _sentencepiece(sample, size, options.tokenizer_type)
    if romanian:
        own = tokenizer.backend.normalizer
        tokenizer.backend.normalizer = normalizers.Sequence([*spelling, *([own] if own else [])])
    if options.vocab_size and len(tokenizer) > size:
        raise LmkitError(
            f"--vocab-size {size} cannot hold this text's characters; use {len(tokenizer)} or more"
        )
    if len(tokenizer) < (wanted := options.vocab_size or _USUAL_SIZE):
        problem = f"the corpus is too small for a vocabulary of {wanted}"
        log.warning("%s, so it has %d (see --vocab-size)", problem, len(tokenizer))
    return tokenizer


def _has_romanian(sample: list[str], characters: int) -> bool:
    """Whether ţ is frequent. Turkish shares the ş, but hardly any other language has a ţ."""
    return sum(text.count("ţ") + text.count("ț") for text in sample) > characters / 2000


def _sample(texts: Iterable[str]) -> list[str]:
    """An even sample of bounded size: whenever it overflows, the chance of being in it falls."""
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    chance, size = 1.0, 0
    for text in texts:
        for start in range(0, len(text), _LONGEST_TEXT):
            if (ticket := draw()) < chance:
                kept.append((ticket, text[start : start + _LONGEST_TEXT]))
                size += len(kept[-1][1])
            if size > _SAMPLE_CHARACTERS * 1.25:
                chance *= 0.8
                kept = [entry for entry in kept if entry[0] < chance]
                size = sum(len(piece) for _, piece in kept)
    return [text for _, text in kept if text.strip()]


def _sentencepiece(sample: list[str], size: int, kind: str) -> Tokenizer:
    normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    )
    # Repeated text makes sentencepiece's search for frequent substrings very slow.
    distinct = [normalizer.normalize_str(text) for text in dict.fromkeys(sample)]
    alphabet = len(set().union(*distinct) | {" "})
    with_bytes = size >= _SIZE_FOR_BYTES
    needed = alphabet + len(ROLES) + 256 * with_bytes
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(distinct),
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0 if 2 * needed <= size else 0.9995,
            byte_fallback=with_bytes,
            normalization_rule_name="identity",
            max_sentence_length=8 * _LONGEST_TEXT,
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            control_symbols=[ROLES["mask"]],
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if "required_chars" in str(error):
            raise LmkitError(
                f"--vocab-size {size} cannot hold this text's characters; use {needed} or more"
            ) from error
        raise LmkitError(f"sentencepiece cannot train on this text: {error}") from error
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    backend = from_sentencepiece(trained, kind, with_bytes)
    backend.normalizer = normalizer
    return Tokenizer(backend, ROLES)


def from_sentencepiece(
    trained: sentencepiece.SentencePieceProcessor, kind: str, with_bytes: bool
) -> tokenizers.Tokenizer:
    pieces = [trained.id_to_piece(i) for i in range(trained.get_piece_size())]
    if kind == "unigram":
        scored = [(piece, trained.get_score(i)) for i, piece in enumerate(pieces)]
        model: models.Model = models.Unigram(scored, trained.unk_id(), with_bytes)
    else:
        ids = {piece: i for i, piece in enumerate(pieces)}
        unknown, merges = pieces[trained.unk_id()], merges_of(pieces)
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=with_bytes)
    backend = tokenizers.Tokenizer(model)
    # A cut after "<" keeps text from matching pieces such as <s> and <0x41>.
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Split("<", "merged_with_previous")]
    )
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joining, decoders.Strip(" ", 1, 0)])
    return backend


def merges_of(pieces: list[str]) -> list[tuple[str, str]]:
    """sentencepiece keeps no merges: it joins whichever neighbours give the earliest piece."""
    known = set(pieces)
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in known and right in known]


def wordpiece_backend(ids: dict[str, int]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=_BERT_ROLES["unk"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _wordpiece(sample: list[str], size: int) -> Tokenizer:
    backend = wordpiece_backend({})
    # The trainer numbers inner characters in hash order, which changes its ties from run to run.
    # Listing them first fixes their ids.
    words = {
        word
        for chunk in {chunk for text in sample for chunk in text.split()}
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(
            backend.normalizer.normalize_str(chunk)
        )
    }
    inner = sorted({f"##{character}" for word in words for character in word[1:]})
    trainer = trainers.WordPieceTrainer(
        vocab_size=size, special_tokens=[*_BERT_ROLES.values(), *inner], show_progress=False
    )
    backend.train_from_iterator(sample, trainer)
    return Tokenizer(wordpiece_backend(backend.get_vocab()), _BERT_ROLES)


def byte_bpe_backend(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_bpe(sample: list[str], size: int) -> Tokenizer:
    backend = byte_bpe_backend(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(ROLES.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    return Tokenizer(backend, ROLES)
