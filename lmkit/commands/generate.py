"""Write a text for each input line."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmkit import progress
from lmkit.commands.runner import LOADING_GROUPS, Output, Runner, report_cuts
from lmkit.commands.streams import StreamOptions, in_windows, open_output
from lmkit.data.store import DataFolder
from lmkit.decoding.settings import SearchOptions
from lmkit.errors import LmkitError
from lmkit.options import Given, option, refuse
from lmkit.text.inputs import EncodingOptions, Inputs, ReadOptions
from lmkit.text.lines import STDIN, find_files
from lmkit.text.pairs import read_side

log = logging.getLogger(__name__)

# Everything that some program or other takes for the end of a line.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


@dataclass(frozen=True)
class GenerateOptions(StreamOptions):
    """Input and output"""

    gen_subset: str = option("test", "The split of a data folder to read.")
    format: Literal["text", "jsonl"] = option("text", "jsonl adds scores, and keeps line breaks.")


@dataclass(frozen=True)
class SourceOptions(EncodingOptions):
    """Reading"""

    dataset: str | None = option(None, "A known layout, such as convai2.")
    source_column: str | None = option(
        None, "Read a table, and use the column of this name or position."
    )
    header: bool | None = option(None, "The table starts with column names.")


def option_groups() -> list[type]:
    return [GenerateOptions, SourceOptions, SearchOptions, *LOADING_GROUPS]


def generate(data: str | PathLike[str] | None = None, **options: Any) -> None:
    """Takes the options of `lmkit generate`, and writes to `output` or standard output."""
    given = Given(options)
    own, reading = given.take(GenerateOptions), ReadOptions(**asdict(given.take(SourceOptions)))
    if given.take(SearchOptions).nbest > 1 and own.format == "text":
        raise LmkitError("--nbest needs --format jsonl, as text has one line for each input")
    from_folder = data or "gen_subset" in given.values
    if from_folder:
        refuse([*given.among(SourceOptions), *{"input"} & given.values.keys()], "a data folder")
    folder = DataFolder(Path(data or "data-bin")) if from_folder else None
    files = [] if folder else find_files([own.input])
    own.check_output(files)
    runner = Runner(given)
    search = runner.search_settings(given)
    given.finish("generate")
    log.info("%s on %s: %s", runner.name, runner.engine.placement, search)

    if folder:
        windows = _stored_sources(folder, own, runner)
    else:
        lines = read_side(Inputs(reading, (own.input,)), targets=False)
        windows = (
            _encode(texts, runner) for texts in in_windows(lines, own.window(files == [STDIN]))
        )
    done, cuts = 0, Counter[str]()
    with open_output(own.output) as write, progress.track("generating") as report:
        for inputs in windows:
            counter = progress.counter(report, done, "inputs")
            found = runner.generate_from_ids(inputs, done, search, cuts, counter)
            write([_formatted(outputs, own.format, "nbest" in given.values) for outputs in found])
            done += len(inputs)
    report_cuts(cuts, done)


def _encode(texts: list[str], runner: Runner) -> list[np.ndarray]:
    """Training strips a source, so generation does too. A prompt's spaces are part of it."""
    return runner.task.encode_inputs(
        texts if runner.task.continues else [text.strip() for text in texts]
    )


def _stored_sources(
    folder: DataFolder, own: GenerateOptions, runner: Runner
) -> Iterator[list[np.ndarray]]:
    folder.require_tokenizer(runner.bundle.tokenizer, runner.name)
    if (sources := folder.open(own.gen_subset).get("source")) is None:
        raise LmkitError(f"{folder.path} holds no sources to generate from; pass --input")
    return in_windows((sources[index] for index in range(len(sources))), own.window(False))


def _formatted(outputs: list[Output], form: str, with_nbest: bool) -> str:
    if form == "text":
        return _LINE_BREAK.sub(" ", outputs[0].text)
    nbest = {"nbest": [asdict(output) for output in outputs]} if with_nbest else {}
    return json.dumps(asdict(outputs[0]) | nbest, ensure_ascii=False)
