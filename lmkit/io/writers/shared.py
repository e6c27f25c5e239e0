"""One output for all the workers that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.io.writers.folder import ResultFolder
from lmkit.io.writers.options import DistributedStreamOptions
from lmkit.io.writers.output import ResultFile
from lmkit.runtime.devices import DeviceOptions, note_idle_cards, place
from lmkit.runtime.distributed import Workers, join_workers


@contextmanager
def shared_output(
    command: str,
    device: DeviceOptions,
    options: DistributedStreamOptions,
    form: str,
    inputs: list[Path],
    folders: list[Path],
) -> Iterator[tuple[Workers, ResultFile]]:
    """Join the workers and open the output. All read every input, and only rank 0's writes count.

    `folders` are the models and data that the command reads besides.
    """
    note_idle_cards(device, command)
    with join_workers(place(device), bool(options.distributed)) as workers, ExitStack() as stack:
        if len(set(workers.all_gather((options.input, options.output)))) > 1:
            # A script has given each its own share.
            workers = Workers(workers.placement)
        if workers.world_size > 1 and not all(path.is_file() for path in inputs):
            raise LmkitError("each worker has to read the input, so name a file with --input")
        own = options if workers.is_rank_0 else replace(options, output=os.devnull)
        if form == "files" and workers.is_rank_0:
            output: ResultFile = ResultFolder(own, form, inputs)
        else:
            output = ResultFile(own, form, inputs + folders, resumable=command == "generate")
        workers.on_rank_0(lambda: bool(stack.enter_context(output)))
        yield workers, output if workers.is_rank_0 else stack.enter_context(output)
