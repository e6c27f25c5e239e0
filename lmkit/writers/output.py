"""Where a command reads and writes, and how many inputs it answers at once."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from lmkit.errors import LmkitError
from lmkit.kernels.devices import Placement
from lmkit.options import option
from lmkit.progress import log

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
        "fewer if they are long, and 1 at a terminal.",
        minimum=1,
    )

    def window(self, from_stdin: bool, placement: Placement) -> tuple[int, float]:
        """The most inputs, and the most characters."""
        if is_typed := from_stdin and sys.stdin.isatty():
            log.info("reading what you type; Ctrl-D ends")
        if self.buffer_size:
            return self.buffer_size, math.inf
        return 1 if is_typed else _WINDOW, placement.traits.characters_per_window

    def check_output(self, inputs: list[Path], resuming: bool = False) -> None:
        if self.output == "-":
            return
        path = Path(self.output)
        if path.is_dir() or not path.parent.is_dir():
            raise LmkitError(f"--output {path} must be a file in a folder that exists")
        if path.is_file() and any(each.exists() and each.samefile(path) for each in inputs):
            raise LmkitError(f"--output {path} is also the input")
        if path.is_file() and path.stat().st_size and not (self.overwrite or resuming):
            raise LmkitError(f"--output {path} already exists; pass --overwrite to replace it")


@contextmanager
def open_output(name: str, append: bool = False) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yields a function that writes lines. A file is not touched before the first results."""
    with ExitStack() as stack:

        @cache
        def target() -> TextIO:
            if name == "-":
                return sys.stdout
            mode: Any = "a" if append else "w"
            return stack.enter_context(Path(name).open(mode, encoding="utf-8", newline="\n"))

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
