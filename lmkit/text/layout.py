"""Takes a text apart into sentences, and puts their translations back into its layout."""

import re
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from lmkit.text.markup import KEPT_BLOCK, Placeholders
from lmkit.text.sentences import split_sentences

_FULL_LINE = 40
"""A shorter line was ended on purpose, as a heading or an address is, and not by wrapping."""
_LINE_BREAK = re.compile(r"((?<!\s)\s*[\n\r\f\v\x85\u2028\u2029]\s*)")
_ONE_BREAK = re.compile(r"[ \t]*\r?\n[ \t]*")
_TABS = re.compile(r"(?<=\S)( *\t[ \t]*)(?=\S)")
_MARKS = re.compile(r"[ \t]*(?:(?:[-*+•]|\[[ xX]\]|\d{1,3}[.)]|#{1,6}|>) +)+(?=\S)")
"""Those that open an item of a list, a heading or a quotation."""
_OPENS_AN_ITEM = re.compile(r"[-*+•–—#>|]|\(?\w{1,3}[.)]\s")
_CLOSES_A_LINE = re.compile(r"""[.!?:;…。！？：|]["'”’»)\]]*$""")
_NEEDS_NO_SPACE = tuple("。！？」』")


class Part(NamedTuple):
    """A stretch of an input that gets an output of its own."""

    text: str
    before: str | None = None
    """The space that stood before it. None for a whole input, whose output is left as it is."""
    after: str = ""

    @property
    def on_one_line(self) -> str:
        """What the model reads."""
        if self.before is None:
            return self.text
        return _LINE_BREAK.sub(" ", Placeholders(self.text).hidden())

    def restored(self, output: str, earlier: str) -> str:
        """The output with this part's space and line breaks, to follow the `earlier` text."""
        if self.before is None:
            return output
        space, output = self.before, Placeholders(self.text).restored(output.strip())
        if earlier and not _LINE_BREAK.search(space):
            is_joined = not output or earlier.endswith(_NEEDS_NO_SPACE)
            space = "" if is_joined else space or " "
        return space + _wrapped_like(self.text, output) + self.after


def sentences_of(text: str) -> list[Part]:
    """A sentence ends at a tab, and at a line break unless the text looks wrapped.

    Blocks of code, front matter and a document's list marks stay as they are, like its space.
    """
    parts, space = list[Part](), ""
    for number, stretch in enumerate(KEPT_BLOCK.split(text)):
        for piece, is_kept in [(stretch, True)] if number % 2 else _pieces(stretch, "\n" in text):
            if is_kept or not (sentence := piece.strip()):
                space += piece
                continue
            before, _, after = piece.partition(sentence)
            parts.append(Part(sentence, space + before))
            space = after
    *others, last = parts or [Part("", "")]
    return [*others, last._replace(after=space if _LINE_BREAK.search(space) else "")]


def joined_outputs(parts: Iterable[Part], outputs: Iterable[str]) -> str:
    pieces = [""]
    for part, output in zip(parts, outputs, strict=True):
        pieces += filter(None, [part.restored(output, pieces[-1])])
    return "".join(pieces)


def _pieces(text: str, has_marks: bool) -> Iterable[tuple[str, bool]]:
    """Sentences, marks and space, each with whether it is a mark."""
    for paragraph in _paragraphs(text):
        found = _MARKS.match(paragraph) if has_marks else None
        yield (marks := found[0] if found else ""), True
        for cell in _TABS.split(paragraph[len(marks) :]):
            yield from ((sentence, False) for sentence in split_sentences(cell))


def _paragraphs(text: str) -> Iterable[str]:
    """Each run of wrapped lines, and the space that follows it."""
    cells, start = [*_LINE_BREAK.split(text), "", ""], 0
    for place in range(0, len(cells) - 2, 2):
        line, space, following = cells[place : place + 3]
        is_open = len(line) >= _FULL_LINE and not _CLOSES_A_LINE.search(line[-8:])
        if not (is_open and _ONE_BREAK.fullmatch(space)) or _OPENS_AN_ITEM.match(following):
            yield from ("".join(cells[start : place + 1]), space)
            start = place + 2


def _wrapped_like(source: str, output: str) -> str:
    """The output with the source's line breaks, each at the space nearest to its own place."""
    *cells, last = _LINE_BREAK.split(source)
    lines, pieces, start = cells[::2], [], 0
    ends = list(accumulate(len(line) + 1 for line in [*lines, last]))
    for share, space in zip(ends, cells[1::2], strict=False):
        wanted = max((len(output) + 1) * share // ends[-1] - 1, start)
        near = [n for n in (output.rfind(" ", start, wanted), output.find(" ", wanted)) if n >= 0]
        end = min(
            near, key=lambda n: abs(n - wanted), default=len(output) if " " in output else wanted
        )
        pieces += [output[start:end].strip(" "), space]
        start = end + output.startswith(" ", end)
    return "".join(pieces) + (output[start:].lstrip(" "))
