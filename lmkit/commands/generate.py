"""Write a text for each input line."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, chain, islice, tee
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lmkit import progress
from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.inference.engine import CacheOptions
from lmkit.inference.settings import LongSourceOptions, Search, SearchOptions
from lmkit.interop.fairseq_lines import FairseqLines, without_bpe
from lmkit.loading.locate import open_data
from lmkit.loading.runner import LOADING_GROUPS, Output, Runner, model_paths, report_cuts
from lmkit.models.digests import DIGEST_LENGTHS
from lmkit.models.languages import LanguageOptions
from lmkit.options import UserOptions, option, refuse
from lmkit.progress import log
from lmkit.readers.hub_sets import split_address
from lmkit.readers.inputs import EncodingOptions, Inputs, ReadOptions
from lmkit.readers.lines import STDIN, find_files, name_of, on_one_line, read_lines, within_limit
from lmkit.readers.pairs import read_side
from lmkit.readers.windows import in_windows
from lmkit.training.workers import Workers
from lmkit.writers.bookmark import Bookmark
from lmkit.writers.forms import as_json
from lmkit.writers.kept import KeptColumns
from lmkit.writers.options import SharedOptions
from lmkit.writers.shared import shared_output

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class GenerateOptions(LongSourceOptions, SharedOptions):
    """Input and output"""

    gen_subset: str = option(
        "test", "The split to read, of a data folder or a --dataset.", aliases=("--split",)
    )
    whole_files: bool = option(False, "Each file is one input, and not each of its lines.")
    format: Literal["text", "jsonl", "fairseq"] = option(
        "text", "jsonl adds scores, and keeps line breaks. fairseq is its S, T, H, D and P lines."
    )
    remove_bpe: str | None = option(
        None, "For a fairseq dictionary: the mark that joins pieces (@@), or sentencepiece."
    )


@dataclass(frozen=True)
class SourceOptions(EncodingOptions):
    """Reading"""

    dataset: str | None = option(None, "A public set, such as xsum; --split fetches it.")
    source_column: tuple[str, ...] = option(
        (), "Read a table, and use the column of this name or position; several are joined."
    )
    header: bool | None = option(None, "The table starts with column names.")


class _Input(NamedTuple):
    source: str | list[int]
    reference: str | None = None
    kept: dict[str, Any] | None = None
    place: dict[str, int] | None = None

    def __repr__(self) -> str:
        """A bookmark has a digest of it, in the first release's form if no column is kept."""
        return f"_Input(source={self.source!r}, reference={self.reference!r}){self.kept or ''}"

    def size(self) -> int:
        return len(self.source) * (1 if isinstance(self.source, str) else _CHARACTERS_PER_TOKEN)


class _Answers(NamedTuple):
    ids: list[np.ndarray]
    outputs: list[list[Output]]
    cuts: Counter[str]


def option_groups() -> list[type]:
    return [
        GenerateOptions,
        SourceOptions,
        SearchOptions,
        *LOADING_GROUPS,
        CacheOptions,
        LanguageOptions,
    ]


def generate(data: str | PathLike[str] | None = None, **options: Any) -> None:
    """Takes the options of `lmkit generate`, and writes to `output` or standard output."""
    given = UserOptions(options)
    own, reading = given.take(GenerateOptions), ReadOptions(**asdict(given.take(SourceOptions)))
    if given.take(SearchOptions).nbest > 1 and own.format == "text":
        raise LmkitError("--nbest needs --format jsonl, as text has one line for each input")
    if own.keep_column and own.format != "jsonl":
        raise LmkitError("--keep-column needs --format jsonl")
    if data and Path(data).is_file():
        raise LmkitError(f"{data} is not a data folder; to read its text, pass --input {data}")
    has_split = "gen_subset" in given.values
    if is_fetched := bool(has_split and reading.dataset and not (data or "input" in given.values)):
        own = replace(own, input=split_address(reading.dataset, own.gen_subset, "--input"))
    folder = open_data(data, given) if data or (has_split and not is_fetched) else None
    # With --input, as for fairseq-interactive, the data only supplies a dictionary.
    stored = folder if "input" not in given.values else None
    if stored:
        refuse(
            given.among(SourceOptions)
            + ["whole_files"] * own.whole_files
            + ["keep_column"] * bool(own.keep_column),
            "a data folder",
        )
    elif not is_fetched:
        refuse({"gen_subset"} & given.values.keys(), "--input")
    if (in_parts := own.long_texts == "windows") and (stored or own.format == "fairseq"):
        raise LmkitError("--long-texts windows reads text from --input, and writes text or jsonl")
    if own.whole_files:
        refuse(set(given.among(SourceOptions)) - {"encoding"}, "--whole-files")
    files = [] if stored else find_files([own.input])
    folders = model_paths(given) + ([folder.path] if folder else [])
    with shared_output("generate", given, own, own.format, files, folders) as (workers, output):
        runner, bookmark = Runner(given, folder, given.take(CacheOptions)), output.bookmark
        search = runner.search_settings(given)
        given.finish("generate")
        log.info("%s on %s: %s", runner.name, runner.placement, search)

        kept = KeptColumns(own.keep_column)
        if stored:
            inputs = _stored(stored, own.gen_subset, runner)
        elif own.whole_files:
            inputs = (
                _whole(path, reading.encoding, runner.generating_task.continues, kept)
                for path in files
            )
        else:
            columns = tuple(runner.bundle.trained_for.columns)
            inputs = _by_line(
                Inputs(reading, (own.input,), answers="ignored", trained_columns=columns),
                runner.generating_task.continues,
                kept,
            )
        with_nbest = "nbest" in given.values
        # Unfinished outputs record this text, and `Bookmark` looks for the format near its end.
        form = f"{own.format!r}, {own.remove_bpe!r}, {with_nbest}" + ", windows" * in_parts
        settings = (f"[{runner.identity(n)}, {search.identity()}, {form}]" for n in DIGEST_LENGTHS)
        limits = own.window(files == [STDIN], runner.placement)
        rest = bookmark.remaining(inputs, settings)
        done = workers.on_first(lambda: bookmark.done)
        windows = in_windows(islice(rest, done - bookmark.done, None), _Input.size, *limits)
        answered = _answered(windows, done, runner, search, workers, in_parts)
        for lines in _lines(answered, runner, search, own, with_nbest, bookmark, kept):
            output.write(lines)
        output.finish()
        log.info("answered %s inputs", f"{bookmark.done:,}")
        report_cuts(bookmark.tallies, bookmark.done)


def _answered(
    windows: Iterator[list[_Input]],
    done: int,
    runner: Runner,
    search: Search,
    workers: Workers,
    in_parts: bool,
) -> Iterator[tuple[list[_Input], _Answers]]:
    if not (first := next(windows, None)):
        return
    is_alone = len(first) == 1 and first[0].size() < runner.placement.traits.characters_per_window
    one_row = search.width == 1 and (is_alone or runner.limits.batch_size == 1)
    engine = runner.build_engine(generating=True, one_row=one_row)

    def answer(numbered: tuple[list[_Input], int]) -> _Answers:
        window, start = numbered
        # Only fairseq's lines show a source's tokens, and they are not written for parts.
        ids = [np.zeros(0, int)] * len(window) if in_parts else _encoded(window, runner)
        cuts = Counter[str]()
        with progress.track("generating", done=start, shown=workers.is_first) as report:
            count = progress.counter(report, start, "done")
            if in_parts:
                texts = [str(each.source) for each in window]
                found = runner.generate_in_parts(texts, start, search, engine, cuts)
            else:
                numbers = range(start, start + len(ids))
                found = runner.generate_from_ids(ids, numbers, search, engine, cuts, count)
        return _Answers(ids, found, cuts)

    every, counted = tee(chain([first], windows))
    starts = accumulate(map(len, counted), initial=done)
    for (window, _), found in workers.in_turns(answer, zip(every, starts, strict=False)):
        yield window, found


def _lines(
    answered: Iterator[tuple[list[_Input], _Answers]],
    runner: Runner,
    search: Search,
    own: GenerateOptions,
    with_nbest: bool,
    bookmark: Bookmark,
    kept: KeptColumns,
) -> Iterator[list[str]]:
    """Each window's lines. The bookmark moves on once they have been taken."""

    def fairseq_for(window: list[_Input]) -> FairseqLines:
        references = [each.reference for each in window if each.reference]
        return FairseqLines(runner.bundle.tokenizer, own.remove_bpe, bookmark.tallies, references)

    fairseq = None
    for window, (ids, found, cuts) in answered:
        if own.format == "fairseq":
            fairseq = fairseq or fairseq_for(window)
        lines: list[str] = []
        bookmark.tallies.update(cuts)
        numbered = enumerate(zip(window, ids, found, strict=True), bookmark.done)
        for number, (each, source, outputs) in numbered:
            outputs = [Output(without_bpe(text, own.remove_bpe), how) for text, how in outputs]
            if fairseq:
                lines += fairseq.lines(number, source, each.reference, outputs)
            elif own.format == "text":
                lines.append(on_one_line(outputs[0].text))
            else:
                record = _record(outputs, with_nbest) | (each.place or {})
                lines.append(as_json(kept.beside(record, each.kept or {})))
        yield lines
        bookmark.advance(window)
    if own.format == "fairseq":
        yield (fairseq or fairseq_for([])).closing(own.gen_subset, search.beam)


def _encoded(window: list[_Input], runner: Runner) -> list[np.ndarray]:
    if not (texts := [each.source for each in window if isinstance(each.source, str)]):
        return [np.array(each.source, np.int64) for each in window]
    return runner.encode_inputs(texts)


def _by_line(inputs: Inputs, are_prompts: bool, kept: KeptColumns) -> Iterator[_Input]:
    warned = are_prompts
    for text in read_side(inputs, targets=False):
        if not warned and (warned := not text.strip()):
            log.warning("each line is an input, even an empty one; see --whole-files")
        yield _Input(text, kept=kept.of_latest(inputs, text), place=inputs.place)


def _whole(path: Path, encoding: str, is_prompt: bool, kept: KeptColumns) -> _Input:
    """A source loses its line breaks, as the texts that models are tuned on have none."""
    text = within_limit("\n".join(read_lines(path, encoding)), name_of(path))
    columns = kept.of_row(["file", "text"], [str(path), text])
    return _Input(text if is_prompt else " ".join(text.split()), kept=columns)


def _stored(folder: DataFolder, split: str, runner: Runner) -> Iterator[_Input]:
    folder.require_tokenizer(runner.bundle.tokenizer, runner.name)
    columns = folder.open(split)
    if (sources := columns.get("source")) is None:
        raise LmkitError(f"{folder.path} holds no sources to generate from; pass --input")
    references = columns.get("reference")
    return (
        _Input(sources[index].tolist(), references.text(index) if references else None)
        for index in range(len(sources))
    )


def _record(outputs: list[Output], with_nbest: bool) -> dict[str, Any]:
    listed = [{"text": output.text, "score": output.hypothesis.score} for output in outputs]
    return listed[0] | ({"nbest": listed} if with_nbest else {})
