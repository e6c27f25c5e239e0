"""Adds a user's words and markers to a tokenizer.

The library's own added tokens lose the space before them, or leave it as a token of its own. So
where spaces belong to tokens, a word goes into the vocabulary itself, as a trained one would.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex
import tokenizers
from tokenizers import AddedToken, Regex, decoders, pre_tokenizers

from lmkit.errors import LmkitError
from lmkit.io.readers.phrases import read_phrases
from lmkit.options import option
from lmkit.text.words import WORD_CHARACTER
from lmkit.tokenization.tokenizer import Tokenizer, added_tokens

_WORD = regex.compile(rf"{WORD_CHARACTER}(.*{WORD_CHARACTER})?")
"""It begins and ends with a letter or digit, of a script that has spaces between its words."""
_NEVER_CHOSEN = -1e4
_LONGEST_TOKEN = 100


@dataclass(frozen=True)
class NewTokenOptions:
    """Tokenizer"""

    add_tokens: str | None = option(
        None, "A file with a word or marker on each line, to add to the vocabulary.", path="file"
    )

    def read(self, encoding: str = "utf-8") -> list[str]:
        if not self.add_tokens:
            return []
        if self.add_tokens.lower().endswith((".json", ".jsonl")):
            raise LmkitError("--add-tokens takes a text file with one token on each line, not JSON")
        if not (tokens := list(dict.fromkeys(read_phrases(Path(self.add_tokens), encoding)))):
            raise LmkitError(f"--add-tokens {self.add_tokens} holds no tokens")
        for token in tokens:
            if len(token) > _LONGEST_TOKEN or not token.isprintable():
                raise LmkitError(
                    f"--add-tokens {self.add_tokens} takes one token on each line, with no tabs "
                    f"and at most {_LONGEST_TOKEN} characters, and has {token[:40]!r}"
                )
        return tokens


def with_tokens(tokenizer: Tokenizer, tokens: Iterable[str]) -> Tokenizer:
    """A copy in which each of these is one token. The ids of all the others stay."""
    if not (wanted := [x for x in dict.fromkeys(tokens) if x not in tokenizer.new_tokens]):
        return tokenizer
    if tokenizer.source:
        raise LmkitError("--add-tokens does not apply to a model that has two tokenizers")
    if special := added_tokens(tokenizer.backend, only_special=True).keys() & wanted:
        raise LmkitError(f"--add-tokens: {min(special)} is one of the model's own special tokens")
    saved = json.loads(tokenizer.backend.to_str())
    pieces = {token: _as_pieces(token, tokenizer.backend, saved) for token in wanted}
    _extend_vocabulary(saved, [x for each in pieces.values() for x in each], tokenizer)
    backend = tokenizers.Tokenizer.from_str(json.dumps(saved))
    apart = [x for x in wanted if not (pieces[x] or _is_one_token(x, tokenizer))]
    _add_apart(backend, apart, saved)
    all_new = [*tokenizer.new_tokens, *wanted]
    return Tokenizer(backend, tokenizer.roles, None, tokenizer.markers, all_new)


def _is_one_token(text: str, tokenizer: Tokenizer) -> bool:
    (ids,) = tokenizer.encode([text])
    return len(ids) == 1 and ids[0] != tokenizer.ids.get("unk")


def _is_byte_level(saved: dict[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps(saved["pre_tokenizer"])


def _as_pieces(token: str, backend: tokenizers.Tokenizer, saved: dict[str, Any]) -> list[str]:
    """A word as the vocabulary spells it: in byte-level BPE, with and without a space before it."""
    if token.startswith(saved["model"].get("continuing_subword_prefix") or "\n"):
        return [token]  # WordPiece's ##ing
    is_unigram = saved["model"]["type"] == "Unigram"
    if not (_WORD.fullmatch(token) and (is_unigram or _is_byte_level(saved))):
        return []
    forms = [token] if is_unigram else [f" {token}", token]
    forms = [backend.normalizer.normalize_str(x) if backend.normalizer else x for x in forms]
    splits = [backend.pre_tokenizer.pre_tokenize_str(form) for form in forms]
    return [piece for ((piece, _),) in splits] if all(len(x) == 1 for x in splits) else []


def _extend_vocabulary(saved: dict[str, Any], pieces: list[str], tokenizer: Tokenizer) -> None:
    known, model = tokenizer.backend.get_vocab(), saved["model"]
    if not (pieces := [piece for piece in dict.fromkeys(pieces) if piece not in known]):
        return
    # Added tokens are numbered after the vocabulary, so they join it to keep their ids.
    added = tokenizer.pieces(range(len(model["vocab"]), len(tokenizer)))
    if model["type"] == "Unigram":
        model["vocab"] += [[token, _NEVER_CHOSEN] for token in added]
        scores = dict(model["vocab"])
        for piece in pieces:
            # It just beats the pieces that it had, and so seldom wins inside another word.
            old = tokenizer.backend.model.tokenize(piece)
            model["vocab"].append([piece, min(1 + sum(scores.get(x.value, 0) for x in old), -1)])
    else:
        model["vocab"] |= {x: n for n, x in enumerate([*added, *pieces], len(model["vocab"]))}
    if model["type"] == "BPE":
        model["ignore_merges"] = True  # A whole word is looked up before it is merged from bytes.


def _add_apart(backend: tokenizers.Tokenizer, tokens: list[str], saved: dict[str, Any]) -> None:
    """These are found in a text before it is split. A word matches only as a whole word."""
    is_bytes, spellings = _is_byte_level(saved), dict[str, str]()
    seen = set[str]()
    for given in tokens:
        is_word = bool(_WORD.fullmatch(given))
        token = backend.normalizer.normalize_str(given) if is_word and backend.normalizer else given
        if token in seen:  # Of two that it reads alike, the library would match either by chance.
            continue
        seen.add(token)
        flags = {"single_word": is_word, "normalized": is_word, "lstrip": not is_bytes}
        backend.add_tokens([AddedToken(given, **flags)])
        # The decoder has to get it in the vocabulary's own spelling.
        if is_bytes:
            ((spelt, _),) = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(token)
            spellings |= {} if token.isascii() else {token: spelt}
        elif suffix := saved["model"].get("end_of_word_suffix"):
            spellings[token] = token + suffix
        elif "▁" in json.dumps(saved["decoder"], ensure_ascii=False):
            spellings[token] = f"▁{token}"
    if spellings:
        steps = [decoders.Replace(Regex(f"^{re.escape(x)}$"), y) for x, y in spellings.items()]
        backend.decoder = decoders.Sequence([*steps, backend.decoder])
