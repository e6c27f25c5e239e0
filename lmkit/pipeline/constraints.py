"""What a user asks of an output's words: terms to write, phrases to avoid, and how it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import regex

from lmkit.errors import LmkitError
from lmkit.generation.bans import bans_for
from lmkit.generation.config import GenerationConfig
from lmkit.generation.logits_processors import NO_TOKEN
from lmkit.generation.terms import word_edges
from lmkit.io.readers.phrases import read_glossary, read_phrases
from lmkit.models.bundle import Bundle
from lmkit.options import Flags, option
from lmkit.text.words import UNSPACED, whole_words
from lmkit.tokenization.tokenizer import Tokenizer

_BEAM_FOR_TERMS = 8
_OPENING_MARKS = regex.compile(r"(?:!?\[|[*(])*\Z")
_LONGEST_PHRASE = 200
"""In characters."""


@dataclass(frozen=True)
class ConstraintOptions:
    """Words"""

    terms: str | None = option(
        None,
        "A TSV of source and target terms. An output gets the targets of its source's terms.",
        path="file",
    )
    ban: str | None = option(
        None, "A file with a phrase on each line that is never written.", path="file"
    )


def constraint_settings(flags: Flags, bundle: Bundle) -> dict[str, Any]:
    """For a `GenerationConfig`. Python may give a dictionary and a list in the place of files."""
    terms, ban, encoding = (
        flags.get("terms", {}),
        flags.get("ban", ()),
        flags.get("encoding", "utf-8"),
    )
    terms = read_glossary(Path(terms), encoding) if isinstance(terms, str | PathLike) else terms
    ban = tuple(read_phrases(Path(ban), encoding) if isinstance(ban, str | PathLike) else ban)
    if not isinstance(terms, Mapping):
        raise LmkitError("terms takes a file's name, or a dictionary of source and target terms")
    for flag, phrases in (("--terms", [*terms, *terms.values()]), ("--ban", ban)):
        for each in phrases:
            if not (isinstance(each, str) and each.strip() and len(each) <= _LONGEST_PHRASE):
                raise LmkitError(
                    f"{flag} takes texts of 1 to {_LONGEST_PHRASE} characters: {each!r:.50}"
                )
    unknown, targets = bundle.tokenizer.ids.get("unk"), list(terms.values())
    for target, ids in zip(targets, bundle.tokenizer.encode(targets), strict=True):
        if unknown in ids or not ids:
            raise LmkitError(f"--terms: the model's tokenizer cannot write {target!r}")
    if ban and (clash := next(filter(whole_words(ban, regex.I).search, targets), None)):
        raise LmkitError(f"--terms asks for {clash!r}, which --ban forbids")
    bans = bans_for(ban, bundle.tokenizer, bundle.config.vocab_size) if ban else None
    edges = word_edges(bundle.tokenizer, bundle.config.vocab_size) if terms else None
    return {"glossary": tuple(terms.items()), "word_edges": edges, "bans": bans}


def config_for_terms(config: GenerationConfig, term_length: int) -> GenerationConfig:
    """A beam that still owes a term can talk on at little cost, which length must not reward."""
    beam, lenpen = max(config.beam, _BEAM_FOR_TERMS), min(config.lenpen, 0.5)
    return replace(config, beam=beam, lenpen=lenpen, stop_when="enough", term_length=term_length)


class Glossary:
    """Finds the terms that a source asks for. A source term in lower case matches any case."""

    def __init__(self, pairs: tuple[tuple, ...], tokenizer: Tokenizer) -> None:
        self._targets, self._tokenizer = dict(pairs), tokenizer
        self._pattern = whole_words(self._targets, regex.I) if pairs else None

    def __bool__(self) -> bool:
        return bool(self._targets)

    def inlined(self, source: str) -> str:
        """The source with target terms in its own terms' places, from where a model copies them."""

        def replacement(found: regex.Match[str]) -> str:
            target, tokenizer = self._spellings(found)[1], self._tokenizer.for_sources
            is_readable = target and tokenizer.ids.get("unk") not in tokenizer.encode([target])[0]
            return target if is_readable else found[0]

        return self._pattern.sub(replacement, source) if self._pattern else source

    def asked_by(self, source: str) -> dict[str, str]:
        """Each target term, with its spelling if it should open the output."""
        asked = {}
        for found in reversed(list(self._pattern.finditer(source) if self._pattern else ())):
            (target, opening), marks = self._spellings(found), self._marks_before(found)
            if target:
                asked[marks + target] = marks + opening
        return asked

    def _marks_before(self, found: regex.Match[str]) -> str:
        """A term is asked for after a space, so the marks that open a link have to come with it."""
        marks = _OPENING_MARKS.findall(found.string[max(found.start() - 4, 0) : found.start()])[0]
        is_writable = self._tokenizer.ids.get("unk") not in self._tokenizer.encode([marks])[0]
        return marks if is_writable else ""

    def _spellings(self, found: regex.Match[str]) -> tuple[str, str]:
        """A source term's target, and that with a capital if the source opens with one."""
        term = found[0]
        cases = (term, term[0].lower() + term[1:], term.lower())
        target = next(filter(None, map(self._targets.get, cases)), "")
        is_capital = not found.start() and term[0].isupper() and term not in self._targets
        return target, target[:1].upper() + target[1:] if is_capital else target

    def tokens(self, asked: dict[str, str], opener: int) -> np.ndarray:
        """(terms, forms, tokens), as generation/terms.py takes them."""
        within = self._tokenizer.encode([f" {target}" for target in asked])
        for target, ids in zip(asked, within, strict=True):
            if regex.match(UNSPACED, target) and not self._tokenizer.decode(ids[:1]).strip():
                del ids[0]
        opening = [[opener, *ids] for ids in self._tokenizer.encode(list(asked.values()))]
        longest = max(map(len, [*within, *opening]))
        # Each form ends before its row does, so that a match can tell where it ends.
        table = np.full((len(asked), 2, longest + 8 - longest % 8), NO_TOKEN)
        for rows, *forms in zip(table, within, opening, strict=True):
            for row, ids in zip(rows, forms, strict=True):
                row[: len(ids)] = ids
        return table
