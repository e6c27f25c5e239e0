"""Text to token ids and back. Every kind of tokenizer runs on the `tokenizers` library."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from lmkit.errors import LmkitError
from lmkit.io.files import read_json, write_json
from lmkit.progress import log

SPELLINGS = {
    "bos": "<s>",
    "pad": "<pad>",
    "eos": "</s>",
    "unk": "<unk>",
    "mask": "<mask>",
    "start": "<start>",
    "delimiter": "<delimiter>",
    "extract": "<extract>",
}
"""The roles of special tokens, and how lmkit spells one that it has to add."""
_SOURCE, _HALF_A_CHARACTER = "source_", "\ufffd"
_CHARACTERS_AT_ONCE = 1 << 19
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


class Tokenizer:
    """A `tokenizers.Tokenizer` with its special tokens named by role, such as "eos".

    It encodes text as text: the spelling of a special token never gives its id.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        roles: dict[str, str],
        source: "Tokenizer | None" = None,
        markers: Iterable[str] = (),
        new_tokens: Iterable[str] = (),
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        # An unknown word that is not marked as special stays in decoded text.
        shown = added_tokens(backend).keys() & {roles.get("unk")}
        special = added_tokens(backend, only_special=True)
        backend.add_special_tokens(sorted(set(roles.values()) - special.keys() - shown))
        backend.encode_special_tokens = True
        self.backend, self.roles = backend, dict(roles)
        self.ids = {role: added_tokens(backend)[spelling] for role, spelling in roles.items()}
        self.markers = {spelling: added_tokens(backend)[spelling] for spelling in markers}
        """Special tokens with no role, such as [E1]. Users write them; decoding leaves them out."""
        self.new_tokens = list(new_tokens)
        """Those that --add-tokens has named."""
        self.source = source
        """The tokenizer of a model's sources, where they have one of their own."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The backend forgets `encode_special_tokens` when it is copied.
        parts = (self.backend, self.roles, self.source, list(self.markers), self.new_tokens)
        return type(self), parts

    @property
    def for_sources(self) -> "Tokenizer":
        return self.source or self

    @property
    def has_source_vocabulary(self) -> bool:
        """Whether sources have ids of their own. Marian's are split otherwise, but share ids."""
        return bool(self.source and self.source.backend.get_vocab() != self.backend.get_vocab())

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    def __getitem__(self, role: str) -> int:
        """The id of the special token that has this role."""
        if role not in self.ids:
            raise LmkitError(f"the model's tokenizer names no special token as its {role}_token")
        return self.ids[role]

    def add_role(self, role: str) -> None:
        self.roles[role] = SPELLINGS[role]
        self.backend.add_special_tokens([SPELLINGS[role]])
        self.ids[role] = added_tokens(self.backend)[SPELLINGS[role]]
        self.__dict__.pop("word_starts", None)

    def encode(self, texts: list[str]) -> list[list[int]]:
        if any(len(text) > _CHARACTERS_AT_ONCE for text in texts):
            return [list(chain.from_iterable(self.encode(_stretches(text)))) for text in texts]
        encode = self.backend.encode_batch_fast
        return [x.ids for part in _parts(texts) for x in encode(part, add_special_tokens=False)]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], np.ndarray]]:
        """Each text's ids, and their start and end characters as (tokens, 2)."""
        encode = self.backend.encode_batch
        encodings = (x for part in _parts(texts) for x in encode(part, add_special_tokens=False))
        return [(each.ids, np.array(each.offsets, int).reshape(-1, 2)) for each in encodings]

    def encode_with_masks(self, texts: list[str]) -> list[list[int]]:
        """The ids of texts in which the user writes the mask token to ask for a filling."""
        split = [text.split(self.roles["mask"]) for text in texts]
        # A mask stands for a word together with the space before it.
        parts = [x for *before, last in split for x in (*map(str.rstrip, before), last)]
        ids, mask = iter(self.encode(parts)), self["mask"]
        return [
            [token for part in islice(ids, len(own)) for token in (mask, *part)][1:]
            for own in split
        ]

    def warn_of_special_tokens(self, texts: Iterable[str]) -> None:
        """Warns if a text spells a special token, which transformers would read as that token."""
        spellings = {self.roles[role] for role in self.roles.keys() - {"mask", "unk"}}
        if found := next((each for text in texts for each in spellings if each in text), None):
            log.warning("an input has %s, which is read as plain text and not as that token", found)

    def decode(self, ids: Iterable[int], shown: Iterable[str] = ()) -> str:
        """The text of the ids, without markers other than those `shown`."""
        hidden = {self.markers[spelling] for spelling in self.markers.keys() - set(shown)}
        kept = [int(each) for each in ids if each not in hidden]
        text = self.backend.decode(kept)
        # The library gives up a whole run of byte tokens if its last character is incomplete.
        if text.endswith(_HALF_A_CHARACTER * 2):
            for end in range(len(kept) - 1, max(len(kept) - 5, 0), -1):
                if not (whole := self.backend.decode(kept[:end])).endswith(_HALF_A_CHARACTER):
                    return whole + _HALF_A_CHARACTER
        return text

    def decode_after(self, previous: int, ids: list[int]) -> str:
        """The text of `ids` as it continues after a token, so that a leading space is kept."""
        before, whole = self.decode([previous]), self.decode([previous, *ids])
        return whole.removeprefix(before) if whole.startswith(before) else self.decode(ids)

    def spellings(self, count: int) -> list[bytes]:
        """What each of the first tokens adds to a text. It may be a part of a character."""
        anchor = self.encode(["a"])[0][-1:]
        before = self.backend.decode(anchor, False)
        texts = self.backend.decode_batch([[*anchor, token] for token in range(count)], False)
        return [
            _bytes_of(piece) if _HALF_A_CHARACTER in text else text.removeprefix(before).encode()
            for piece, text in zip(self.pieces(range(count)), texts, strict=True)
        ]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        return [self.backend.id_to_token(int(each)) or "" for each in ids]

    @cached_property
    def ordinary_ids(self) -> np.ndarray:
        """The ids that noise may put into a text."""
        special = added_tokens(self.backend, only_special=True) | self.markers
        return np.setdiff1d(np.arange(len(self)), [*special.values()])

    @cached_property
    def word_starts(self) -> np.ndarray:
        """For each id, whether its token opens a word."""
        pieces = self.pieces(range(len(self)))
        if prefix := getattr(self.backend.model, "continuing_subword_prefix", None):
            return np.array([not piece.startswith(prefix) for piece in pieces])
        # Byte-level BPE spells a space and a line feed as Ġ and Ċ. Chinese and Japanese have no
        # spaces, so there each piece counts as a word.
        return np.array(
            [piece.startswith(("▁", "Ġ", "Ċ")) or "\u3000" <= piece < "\ua000" for piece in pieces]
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of how it encodes text, whatever special tokens were added."""
        # The last digit of a unigram score can change each time that the library reads it.
        saved = json.loads(self.backend.to_str(), parse_float=lambda text: str(np.float32(text)))
        added = saved["added_tokens"]
        words = [x for x in added if not (x["special"] or x["content"] in self.markers)]
        rules = [saved[part] or {} for part in ("normalizer", "pre_tokenizer", "model")]
        # Accents go with the case, unless they are kept on purpose.
        keeps_accents = rules[0].get("lowercase") and rules[0].get("strip_accents") is False
        rules = [{key: value for key, value in rule.items() if value} for rule in rules]
        rules += [{"keeps_accents": True}] if keeps_accents else []
        return hashlib.sha256(json.dumps([rules, words], sort_keys=True).encode()).hexdigest()[:16]

    @property
    def fingerprints(self) -> tuple[str, str]:
        return self.fingerprint, self.for_sources.fingerprint

    def save(self, folder: Path, prefix: str = "") -> None:
        (folder / f"{prefix}tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        roles: dict[str, Any] = {f"{role}_token": spelling for role, spelling in self.roles.items()}
        lists = {"markers": list(self.markers), "new_tokens": self.new_tokens}
        lists = {name: tokens for name, tokens in lists.items() if tokens}
        write_json(folder / f"{prefix}tokenizer_config.json", roles | lists)
        if self.source:
            self.source.save(folder, _SOURCE)

    @classmethod
    def load(cls, folder: Path, prefix: str = "") -> Self:
        saved = read_json(path := folder / f"{prefix}tokenizer_config.json")
        roles = {role: saved[f"{role}_token"] for role in SPELLINGS if f"{role}_token" in saved}
        if not all(spelling and isinstance(spelling, str) for spelling in roles.values()):
            raise LmkitError(f"{path} is damaged: a special token is not text")
        has_source = not prefix and (folder / f"{_SOURCE}tokenizer.json").exists()
        source = cls.load(folder, _SOURCE) if has_source else None
        backend = read_backend(folder / f"{prefix}tokenizer.json")
        markers = [each for each in saved.get("markers", ()) if each in added_tokens(backend)]
        return cls(backend, roles, source, markers, saved.get("new_tokens", ()))


def _bytes_of(piece: str) -> bytes:
    """A byte piece's bytes. Byte-level BPE spells those that do not print from 256 on."""
    if piece.startswith("<0x"):
        return bytes.fromhex(piece[3:5])
    hidden = [*range(33), *range(127, 161), 173]
    codes = (hidden[x - 256] if 256 <= x < 256 + len(hidden) else x for x in map(ord, piece))
    return bytes(code for code in codes if code < 256)


def _stretches(text: str) -> list[str]:
    """A huge text in stretches that tokenise as it does, since each ends with a word."""
    found, start = [], 0
    while len(text) - start > _CHARACTERS_AT_ONCE:
        last = start + _CHARACTERS_AT_ONCE
        space = _SPACE_BETWEEN_WORDS.search(text, last - _CHARACTERS_AT_ONCE // 2, last)
        found.append(text[start : (start := space.start() if space else last)])
    return [*found, text[start:]]


def _parts(texts: list[str]) -> Iterator[list[str]]:
    """The texts in batches, as the library takes over 100 bytes for each character in one."""
    start = size = 0
    for end, text in enumerate(texts, 1):
        if (size := size + len(text)) >= _CHARACTERS_AT_ONCE or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise LmkitError(f"cannot read the tokenizer {path}: {error}") from error


def added_tokens(backend: tokenizers.Tokenizer, only_special: bool = False) -> dict[str, int]:
    added = backend.get_added_tokens_decoder().items()
    return {token.content: number for number, token in added if token.special or not only_special}
