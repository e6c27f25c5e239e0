"""Splits raw text into words in the way of a tagger's training data."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Self

import numpy as np
import regex

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""Scripts that put no spaces between words."""

WORD_CHARACTER = rf"(?:(?!{UNSPACED})\w)"
"""A letter or a digit of a script whose words stand between spaces."""
_UNSPACED_LETTER = regex.compile(UNSPACED)
_SPACED_WORD = regex.compile(rf"(?V1)[\p{{L}}--{UNSPACED}]+")

# A run of letters and digits, or else one character as a reader sees it.
_RUN = regex.compile(rf"{WORD_CHARACTER}+")
_ATOM = regex.compile(rf"{_RUN.pattern}|\X")
_BEFORE_NOT = regex.compile(r"(?i)(?<=\w)(?=n['’]t\b)")
_USUAL_JOINTS = dict.fromkeys(["-", ".", "&", *(f"0{mark}0" for mark in "-.&,:/")], "inside")
_MOST_ATOMS, _MOST_WORDS = 12, 50_000
# A mark that stands alone mostly had spaces around it, which says little about one that has none.
_WEIGHTS = {"before": 1, "inside": 1, "alone": 0.25}
_SHAPES = {"address": r"https?://\S+", "handle": r"[@#]\w+", "katakana": r"[\p{Katakana}ー]{2,}"}


@dataclass(frozen=True)
class WordSplitter:
    """A rule-based word tokenizer, whose rules can be learned from words that are already split."""

    joints: dict[str, str] = field(default_factory=dict)
    """Where a mark between two runs goes: with the word `before`, `inside` one, or `alone`."""
    words: list[str] = field(default_factory=lambda: ["'s"])
    """Those that the joints alone would break up."""
    shapes: list[str] = field(default_factory=list)
    """Kinds of words that are kept whole, though they have not been seen."""
    by_character: bool = False

    @classmethod
    def learned_from(cls, words: Iterable[str]) -> Self:
        """Learn the rules from a corpus' words. An empty word stands between sentences."""
        seen: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        compounds, distinct = Counter[str](), set()
        for (before, word), (_, after) in pairwise(pairwise(chain([""], words, [""]))):
            distinct.add(word)
            if _RUN.fullmatch(word):
                continue
            atoms = _ATOM.findall(word)
            compounds[_key(word)] += len(atoms) > 1
            around = [before[-1:], *atoms, after[:1]]
            for place in range(len(atoms)):
                if joint := _joint(*around[place : place + 3]):
                    is_first, is_last = place == 0, place == len(atoms) - 1
                    how = [["inside", "before"], ["after", "alone"]][is_first][is_last]
                    # Other words that start or end in a mark are few, and are learned one by one.
                    if how in ("inside", "alone") or (how == "before" and joint in "'-"):
                        seen[joint][how].add(f"{before} {after}" if how == "alone" else word)
        joints = {
            joint: max(_WEIGHTS, key=lambda how: _WEIGHTS[how] * len(ways[how]))
            for joint, ways in seen.items()
        }
        shapes = [
            x for x, shape in _SHAPES.items() if any(regex.fullmatch(shape, w) for w in distinct)
        ]
        by_joints = cls(joints, [], shapes)
        ranked = (word for word, _ in (+compounds).most_common())
        broken = [word for word in ranked if word == "n't" or by_joints(word) != [word]]
        is_unspaced = any(regex.match(UNSPACED, word) for word in distinct)
        by_character = is_unspaced and all(regex.fullmatch(r"\X?", word) for word in distinct)
        return cls(joints, broken[:_MOST_WORDS], shapes, by_character)

    @cached_property
    def _known(self) -> set[str]:
        return set(self.words)

    @cached_property
    def _atom(self) -> regex.Pattern[str]:
        return regex.compile("|".join([*map(_SHAPES.__getitem__, self.shapes), _ATOM.pattern]))

    def __call__(self, text: str) -> list[str]:
        if self.by_character:
            return regex.findall(r"\X", "".join(text.split()))
        text = _BEFORE_NOT.sub(" ", text) if "n't" in self._known else text
        return [word for chunk in text.split() for word in self._joined(self._pieces(chunk))]

    def _pieces(self, chunk: str) -> list[str]:
        """The longest known word at each place, or else an atom."""
        atoms, pieces, start = self._atom.findall(chunk), [], 0
        while start < len(atoms):
            ends = range(min(start + _MOST_ATOMS, len(atoms)), start + 1, -1)
            end = next((n for n in ends if _key("".join(atoms[start:n])) in self._known), start + 1)
            pieces.append("".join(atoms[start:end]))
            start = end
        return pieces

    def _joined(self, pieces: list[str]) -> list[str]:
        words: list[list[str]] = []
        continues = False
        for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
            joint = _joint(before, piece, after)
            how = self.joints.get(joint) or _USUAL_JOINTS.get(joint)
            if not (continues or how in ("inside", "before")):
                words.append([])
            words[-1].append(piece)
            continues = how == "inside"
        return ["".join(parts) for parts in words]


def _key(word: str) -> str:
    """A word's form for lookup. It keeps case before a full stop, to tell `No.` from `no`."""
    word = unicodedata.normalize("NFC", word).replace("’", "'")
    return word if word.endswith(".") else word.lower()


def _joint(before: str, mark: str, after: str) -> str:
    """Names a punctuation mark that stands between two runs."""
    if len(mark) != 1 or mark.isalnum() or not (_RUN.match(before[-1:]) and _RUN.match(after)):
        return ""
    return f"0{mark}0" if before[-1].isdigit() and after[0].isdigit() else _key(mark)


def split_at_marks(text: str) -> list[str]:
    """The finest words: each run of letters and digits, and each other character on its own."""
    return [atom for chunk in text.split() for atom in _ATOM.findall(chunk)]


def is_in_word(character: str) -> bool:
    return bool(_RUN.match(character))


def is_mostly_unspaced(text: str) -> bool:
    """Whether spaces would find few of its words, as in Chinese, Japanese or Thai."""
    return len(_UNSPACED_LETTER.findall(text)) > len(_SPACED_WORD.findall(text))


def whole_characters(text: str, offsets: np.ndarray) -> np.ndarray:
    """Widen (tokens, 2) offsets to whole graphemes, lest they part a letter from its accent."""
    if text.isascii():
        return offsets
    edges = np.cumsum([0, *map(len, regex.findall(r"\X", text))])
    starts, ends = edges.searchsorted(offsets[:, 0], "right") - 1, edges.searchsorted(offsets[:, 1])
    return np.stack([edges[starts], edges[ends]], axis=1)


def word_offsets(words: Sequence[str], text: str | None) -> list[tuple[int, int]]:
    """Each word's start and end in `text`, or with none in the words joined by spaces."""
    if text is None:
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    # Splitting drops spaces and nothing else.
    places = [place for place, character in enumerate(text) if not character.isspace()]
    edges = pairwise(accumulate(map(len, words), initial=0))
    return [(places[start], places[end - 1] + 1) for start, end in edges]


def whole_words(phrases: Iterable[str], flags: int = 0) -> regex.Pattern[str]:
    """Finds the longest of the phrases at a place, unless it is a part of a longer word."""
    edge = rf"(?!(?<={WORD_CHARACTER}){WORD_CHARACTER})"
    return regex.compile(rf"{edge}\L<phrases>{edge}", flags, phrases=list(phrases))
