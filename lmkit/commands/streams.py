"""Reading inputs a window at a time, and writing results as they come."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TextIO, TypeVar

from lmkit.errors import LmkitError
from lmkit.options import option

T = TypeVar("T")

_WINDOW = 1024


@dataclass(frozen=True)
class StreamOptions:
    """Input and output"""

    input: str = option("-", "File or folder to read; - is standard input.")
    output: str = option("-", "File to write; - is standard output.")
    overwrite: bool = option(False, "Replace an existing --output.")
    buffer_size: int | None = option(
        None,
        "Inputs that are read, sorted by length and answered together. Default: 1024, "
        "or 1 at a terminal.",
        minimum=1,
    )

    def window(self, from_stdin: bool) -> int:
        return self.buffer_size or (1 if from_stdin and sys.stdin.isatty() else _WINDOW)

    def check_output(self, inputs: list[Path]) -> None:
        if self.output == "-":
            return
        path = Path(self.output)
        if path.is_dir() or not path.parent.is_dir():
            raise LmkitError(f"--output {path} must be a file in a folder that exists")
        if path.is_file() and any(each.exists() and each.samefile(path) for each in inputs):
            raise LmkitError(f"--output {path} is also the input")
        if path.is_file() and path.stat().st_size and not self.overwrite:
            raise LmkitError(f"--output {path} already exists; pass --overwrite to replace it")


def in_windows(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while window := list(islice(remaining, size)):
        yield window


@contextmanager
def open_output(name: str) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yields a function that writes lines. A file is not touched before the first results."""
    with ExitStack() as stack:

        @cache
        def target() -> TextIO:
            if name == "-":
                return sys.stdout
            return stack.enter_context(Path(name).open("w", encoding="utf-8", newline="\n"))

        def write(lines: Iterable[str]) -> None:
            try:
                target().writelines(line + "\n" for line in lines)
                target().flush()
            except BrokenPipeError:
                raise
            except OSError as error:
                with suppress(OSError):
                    stack.close()
                raise LmkitError(f"cannot write --output {name}: {error.strerror}") from error

        yield write
        write([])
