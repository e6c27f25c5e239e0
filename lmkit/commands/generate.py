"""Write a text for each input line."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice, tee
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lmkit import progress
from lmkit.checkpoints import upgrades
from lmkit.checkpoints.fairseq.data import FairseqData
from lmkit.checkpoints.loading import open_data
from lmkit.data.store import DataFolder
from lmkit.engine.engine import EngineOptions
from lmkit.errors import LmkitError
from lmkit.generation.config import GenerationConfig, GenerationOptions, LongTextOptions
from lmkit.io.readers.hub_sets import split_address
from lmkit.io.readers.inputs import EncodingOptions, Inputs, ReadOptions
from lmkit.io.readers.lines import STDIN, find_files, name_of, on_one_line, read_lines, within_limit
from lmkit.io.readers.pairs import read_side
from lmkit.io.readers.windows import in_windows
from lmkit.io.writers.bookmark import Bookmark
from lmkit.io.writers.forms import as_json
from lmkit.io.writers.kept import KeptColumns
from lmkit.io.writers.options import DistributedStreamOptions
from lmkit.io.writers.shared import shared_output
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, given, option, parse_flags, refuse, resolve
from lmkit.pipeline.generation import Output, report_cuts
from lmkit.pipeline.loaded_model import LOADING_GROUPS, LoadConfig, LoadedModel, open_model
from lmkit.progress import log
from lmkit.reports.fairseq_lines import FairseqLines, without_bpe
from lmkit.runtime.distributed import Workers

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class GenerateOptions(LongTextOptions, DistributedStreamOptions):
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
        """The text of which a bookmark has a digest."""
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
        GenerationOptions,
        *LOADING_GROUPS,
        EngineOptions,
        LanguageOptions,
    ]


@dataclass(frozen=True)
class GenerateConfig:
    """The resolved options of `generate`, but for those whose defaults are the model's."""

    own: GenerateOptions
    reading: ReadOptions
    languages: LanguageOptions
    loading: LoadConfig


def generate(data: str | PathLike[str] | None = None, **options: Any) -> None:
    """Takes the options of `lmkit generate`, and writes to `output` or standard output."""
    flags = parse_flags(options, option_groups(), "generate")
    config, folder = _resolved(data, flags)
    own, loading = config.own, config.loading
    # With --input, as for fairseq-interactive, the data only supplies a dictionary.
    stored = folder if "input" not in flags else None
    files = [] if stored else find_files([own.input])
    folders = loading.paths + ([folder.path] if folder else [])
    opened = shared_output("generate", loading.device, own, own.format, files, folders)
    with opened as (workers, output):
        model, bookmark = open_model(loading, folder), output.bookmark
        if isinstance(folder, FairseqData) and not model.bundle.languages:
            flags = {**flags, "source_lang": None, "target_lang": None}  # They chose its files.
        search = model.generation_config(flags)
        log.info("%s on %s: %s", model.name, model.placement, search)

        kept, with_nbest = KeptColumns(own.keep_column), "nbest" in flags
        inputs = _stored(stored, own.gen_subset, model) if stored else _read(config, model, kept)
        limits = own.window(files == [STDIN], model.placement)
        rest = bookmark.remaining(inputs, _bookmark_settings(model, search, own, with_nbest))
        done = workers.on_rank_0(lambda: bookmark.done)
        windows = in_windows(islice(rest, done - bookmark.done, None), _Input.size, *limits)
        answered = _answered(windows, done, model, search, workers, own.long_texts)
        for lines in _lines(answered, model, search, own, with_nbest, bookmark, kept):
            output.write(lines)
        output.finish()
        log.info("answered %s inputs", f"{bookmark.done:,}")
        report_cuts(bookmark.tallies, bookmark.done)


def _resolved(
    data: str | PathLike[str] | None, flags: Flags
) -> tuple[GenerateConfig, DataFolder | None]:
    """The options, with any that contradict each other refused, and any data folder."""
    config = resolve(GenerateConfig, flags)
    own, dataset, has_input = config.own, config.reading.dataset, "input" in flags
    if resolve(GenerationOptions, flags).nbest > 1 and own.format == "text":
        raise LmkitError("--nbest needs --format jsonl, as text has one line for each input")
    if own.keep_column and own.format != "jsonl":
        raise LmkitError("--keep-column needs --format jsonl")
    if data and Path(data).is_file():
        raise LmkitError(f"{data} is not a data folder; to read its text, pass --input {data}")
    folder, has_split = None, "gen_subset" in flags
    if has_split and dataset and not (data or has_input):
        own = replace(own, input=split_address(dataset, own.gen_subset, "--input"))
    elif data or has_split:
        folder = open_data(data, config.languages)
    if is_stored := folder and not has_input:
        unfit = [name for name in ("whole_files", "keep_column") if getattr(own, name)]
        refuse(given(flags, SourceOptions) + unfit, "a data folder")
    elif has_split and has_input:
        refuse(["gen_subset"], "--input")
    if own.long_texts == "windows" and (is_stored or own.format == "fairseq"):
        raise LmkitError("--long-texts windows reads text from --input, and writes text or jsonl")
    if own.whole_files:
        refuse(set(given(flags, SourceOptions)) - {"encoding"}, "--whole-files")
    return replace(config, own=own), folder


def _bookmark_settings(
    model: LoadedModel, search: GenerationConfig, own: GenerateOptions, with_nbest: bool
) -> Iterator[str]:
    """All that decides the outputs, as the text that a bookmark stores, for each kind of digest."""
    form = f"{own.format!r}, {own.remove_bpe!r}, {with_nbest}"
    form += ", windows" * (own.long_texts == "windows")
    for digests in zip(*map(upgrades.digests_of, (model.bundle, *model.others)), strict=True):
        yield f"[{list(digests), model.placement.precision}, {search.identity()}, {form}]"


def _answered(
    windows: Iterator[list[_Input]],
    done: int,
    model: LoadedModel,
    search: GenerationConfig,
    workers: Workers,
    long_texts: str,
) -> Iterator[tuple[list[_Input], _Answers]]:
    def answer(numbered: tuple[list[_Input], int]) -> _Answers:
        window, start = numbered
        generation = model.generation([each.source for each in window], search, long_texts, start)
        with progress.track("generating", done=start, shown=workers.is_rank_0) as report:
            found = generation.run(progress.counter(report, start, "done"))
        return _Answers(generation.ids, found, generation.cuts)

    every, counted = tee(windows)
    starts = accumulate(map(len, counted), initial=done)
    for (window, _), found in workers.map_stream(answer, zip(every, starts, strict=False)):
        yield window, found


def _lines(
    answered: Iterator[tuple[list[_Input], _Answers]],
    model: LoadedModel,
    search: GenerationConfig,
    own: GenerateOptions,
    with_nbest: bool,
    bookmark: Bookmark,
    kept: KeptColumns,
) -> Iterator[list[str]]:
    """Each window's lines. The bookmark moves on once they have been taken."""

    def fairseq_for(window: list[_Input]) -> FairseqLines:
        references = [each.reference for each in window if each.reference]
        return FairseqLines(model.bundle.tokenizer, own.remove_bpe, bookmark.tallies, references)

    fairseq = None
    for window, (ids, found, cuts) in answered:
        if own.format == "fairseq":
            fairseq = fairseq or fairseq_for(window)
        lines: list[str] = []
        bookmark.tallies.update(cuts)
        for row, (each, outputs) in enumerate(zip(window, found, strict=True)):
            outputs = [Output(without_bpe(text, own.remove_bpe), how) for text, how in outputs]
            if fairseq:
                lines += fairseq.lines(bookmark.done + row, ids[row], each.reference, outputs)
            elif own.format == "text":
                lines.append(on_one_line(outputs[0].text))
            else:
                record = _record(outputs, with_nbest) | (each.place or {})
                lines.append(as_json(kept.beside(record, each.kept or {})))
        yield lines
        bookmark.advance(window)
    if own.format == "fairseq":
        yield (fairseq or fairseq_for([])).closing(own.gen_subset, search.beam)


def _read(config: GenerateConfig, model: LoadedModel, kept: KeptColumns) -> Iterator[_Input]:
    own, reading, are_prompts = config.own, config.reading, model.generative_task.continues
    if own.whole_files:
        return (_whole(x, reading.encoding, are_prompts, kept) for x in find_files([own.input]))
    columns = tuple(model.bundle.metadata.columns)
    inputs = Inputs(reading, (own.input,), answers="ignored", trained_columns=columns)
    return _by_line(inputs, are_prompts, kept)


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


def _stored(folder: DataFolder, split: str, model: LoadedModel) -> Iterator[_Input]:
    folder.require_tokenizer(model.bundle.tokenizer, model.name)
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
