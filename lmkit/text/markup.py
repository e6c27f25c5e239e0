"""What a translation must leave as it is: Markdown's code and addresses, and HTML's tags.

Plain text passes through here too. So a form counts only where prose is unlikely to look like it.
"""

import re
from itertools import count

_BLOCKS = {
    "front matter": r"\A---\r?\n\w[\w-]*:.*\n(?:(?!---).*\n)*+---",
    "front matter in TOML": r"\A\+\+\+\r?\n(?:(?!\+\+\+).*\n)*+\+\+\+",
    "fenced code": r"^ *```.*\n(?:(?! *```).*\n)*+ *```.*",
    "code between tildes": r"^ *~~~ ?[\w+-]* *\r?\n(?![ \r]*\n)(?:(?! *~~~).*\n)*+ *~~~ *\r?$",
    # An indented quotation opens with a capital or a mark, or ends as a sentence does.
    "indented code": r"(?:(?<=\n\n)|(?<=\n\r\n))(?:    |\t)[ \t]*+(?![a-z]{1,3}\) |[a-z]\. )[$a-z]"
    r"[^\r\n]*+(?:\r?\n(?:[ \t\r]*\n)?(?:    |\t)[^\r\n]++){0,500}+(?<![.!?,])",
    "comment": r"^ *<!--(?:(?!<!--|-->)[\s\S])*+-->",
    "definition of a link": r"^ *\[[^]^\n]{1,200}\]: +<?(?:\w+://|[./#])\S*+(?: +\".*\")?\r?$",
}
KEPT_BLOCK = re.compile(f"({'|'.join(_BLOCKS.values())})", re.MULTILINE)

_SPANS = {
    "code": r"(?<!`)`[^`\s](?:[^`\n]{0,200}[^`\s])?`(?!`)",
    "target of a link": r"(?<=\]\()(?:[^()\s]|\([^()\s]{0,200}\)){1,500}+"
    r"(?: \"[^\"\n]{0,200}\")?(?=\))",
    "label of a link": r"(?<=[^\d\]]\]\[)[^][\n]{1,200}(?=\])",
    "comment or tag": r"<!--.{0,500}?-->|</?[a-z][^<>\n]{0,500}>",
    "address": r"\bhttps?://[^\s<>]{0,500}[^\s<>.,;:!?)\]\"'”’*]",
}
_KEPT_SPAN = re.compile("|".join(_SPANS.values()))
_NAME = re.compile(r"( ?)(X\d+)( ?)")


class Placeholders:
    """Names that a model will copy, in the places of a sentence's code, addresses and tags."""

    def __init__(self, text: str) -> None:
        self._text = text
        names = (name for n in count(1) if (name := f"X{n}") not in text)
        self._names = dict(zip(dict.fromkeys(_KEPT_SPAN.findall(text)), names, strict=False))

    def hidden(self) -> str:
        """The sentence with the names. A tag's is set apart from the word that it touches."""

        def name(found: re.Match[str]) -> str:
            before, after = self._beside(*found.span()) if _is_tag(found[0]) else ("", "")
            return " " * before.isalnum() + self._names[found[0]] + " " * after.isalnum()

        return _KEPT_SPAN.sub(name, self._text)

    def restored(self, output: str) -> str:
        """What the model has left out goes at the end, so that nothing is lost."""
        if not (spans := {name: span for span, name in self._names.items()}):
            return output

        def span_of(found: re.Match[str]) -> str:
            if not (span := spans.get(found[2])):
                return found[0]
            start = self._text.index(span)
            before, after = self._beside(start, start + len(span)) if _is_tag(span) else ("", "")
            return found[1] * (not before.isalnum()) + span + found[3] * (not after.isalnum())

        output = _NAME.sub(span_of, output)
        return " ".join([output, *(each for each in self._names if each not in output)]).lstrip()

    def _beside(self, start: int, end: int) -> tuple[str, str]:
        return self._text[max(start - 1, 0) : start], self._text[end : end + 1]


def _is_tag(span: str) -> bool:
    return span.startswith("<")
