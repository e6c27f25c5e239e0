"""One output for all the workers that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.kernels.devices import InferenceDeviceOptions, note_idle_cards, place
from lmkit.options import UserOptions
from lmkit.training.workers import Workers, join_workers
from lmkit.writers.options import SharedOptions
from lmkit.writers.output import ResultFile


@contextmanager
def shared_output(
    command: str,
    given: UserOptions,
    options: SharedOptions,
    form: str,
    inputs: list[Path],
    folders: list[Path],
) -> Iterator[tuple[Workers, ResultFile]]:
    """Every worker reads all the inputs. What any but the first writes is dropped.

    `folders` are the models and data that the command reads besides.
    """
    note_idle_cards(device := given.take(InferenceDeviceOptions), command)
    with join_workers(place(device), bool(options.distributed)) as workers, ExitStack() as stack:
        if len(set(workers.gather((options.input, options.output)))) > 1:
            # A script has given each its own share.
            workers = Workers(workers.placement)
        if workers.count > 1 and not all(path.is_file() for path in inputs):
            raise LmkitError("each worker has to read the input, so name a file with --input")
        own = options if workers.is_first else replace(options, output=os.devnull)
        output = ResultFile(own, form, inputs + folders, resumable=command == "generate")
        workers.on_first(lambda: bool(stack.enter_context(output)))
        yield workers, output if workers.is_first else stack.enter_context(output)
