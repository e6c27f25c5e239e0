"""The options for where a command reads and writes, and how many inputs it answers at once."""

import math
import sys
from dataclasses import dataclass

from lmkit.options import option
from lmkit.progress import log
from lmkit.runtime.devices import Placement

_WINDOW = 1024


@dataclass(frozen=True)
class StreamOptions:
    """Input and output"""

    input: str = option("-", "File or folder to read; - is standard input.", path="file")
    output: str = option("-", "File to write; - is standard output.", path="file")
    overwrite: bool = option(False, "Replace an existing --output.")
    keep_column: tuple[str, ...] = option(
        (), "Copy this column of the input into each result; all copies every one. Repeatable."
    )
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


@dataclass(frozen=True)
class DistributedStreamOptions(StreamOptions):
    """Input and output"""

    distributed: bool | None = option(
        None, "Under torchrun, the workers share the inputs. Default: yes, but not from Python."
    )
