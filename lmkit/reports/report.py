"""What `inspect` returns: lines of text whose parts a front end may colour."""

import re
from dataclasses import dataclass, field
from typing import Any

Span = tuple[str, str]
"""Text, and its role: "", "heading", "noise", "target", or "curve0", "curve1" and so on."""


def as_markdown(text: str) -> str:
    """A user's text on one line, where Markdown shows it as it is."""
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


@dataclass
class Report:
    """Lines of text, each made of spans that have a role."""

    lines: list[list[Span]] = field(default_factory=list)
    data: dict[str, Any] | None = None
    """For runs and models, what `--json` prints."""

    def add(self, *spans: str | Span) -> None:
        self.lines.append([(span, "") if isinstance(span, str) else span for span in spans])

    def heading(self, text: str) -> None:
        if self.lines:
            self.add()
        self.add((text, "heading"))

    def table(self, rows: dict[str, object]) -> None:
        width = max(map(len, rows), default=0)
        for name, value in rows.items():
            self.add(f"  {name:<{width}}  {value}")

    def columns(self, rows: list[list[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.add(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip())

    def __str__(self) -> str:
        return "\n".join("".join(text for text, _ in line) for line in self.lines)
