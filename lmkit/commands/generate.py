"""Write a text for each input line."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice, repeat, starmap, tee
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lmkit.checkpoints import upgrades
from lmkit.checkpoints.fairseq.data import FairseqData
from lmkit.checkpoints.loading import open_data
from lmkit.data.store import DataFolder
from lmkit.engine.engine import EngineOptions
from lmkit.errors import LmkitError
from lmkit.generation.config import GenerationConfig, GenerationOptions, LongTextOptions
from lmkit.io.configurable import configurable
from lmkit.io.readers.hub_sets import split_address
from lmkit.io.readers.inputs import EncodingOptions, Inputs, ReadOptions
from lmkit.io.readers.lines import (
    STDIN,
    find_files,
    on_one_line,
    read_document,
)
from lmkit.io.readers.pairs import read_side, read_starts
from lmkit.io.readers.windows import in_windows
from lmkit.io.writers.bookmark import Bookmark
from lmkit.io.writers.forms import as_json
from lmkit.io.writers.kept import KeptColumns
from lmkit.io.writers.options import DistributedStreamOptions
from lmkit.io.writers.output import names_a_folder, with_format_of_output
from lmkit.io.writers.shared import shared_output
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, argument, given, option, parse_flags, refuse, resolve
from lmkit.pipeline.constraints import ConstraintOptions
from lmkit.pipeline.generation import Generation, Output, long_texts_for, report_cuts
from lmkit.pipeline.loaded_model import LOADING_GROUPS, LoadConfig, LoadedModel, open_model
from lmkit.pipeline.read_ahead import finished_in_order
from lmkit.progress import log
from lmkit.reports.fairseq_lines import FairseqLines, without_bpe
from lmkit.runtime.distributed import Workers

_CHARACTERS_PER_TOKEN = 4
_MOST_OPEN_WINDOWS = 32


@dataclass(frozen=True)
class GenerateOptions(DistributedStreamOptions):
    """Input and output"""

    gen_subset: str = option(
        "test", "The split to read, of a data folder or a --dataset.", aliases=("--split",)
    )
    whole_files: bool = option(False, "Each file is one input, and not each of its lines.")
    format: Literal["text", "jsonl", "fairseq"] = option(
        "text",
        "jsonl adds scores and ids, and keeps line breaks. fairseq is its S, T, H, D and P "
        "lines. Default: jsonl for a folder of documents or an --output named *.jsonl, else text.",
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
    prefix_column: str | None = option(None, "The table's column that says how each output starts.")
    header: bool | None = option(None, "The table starts with column names.")


class _Input(NamedTuple):
    source: str | list[int]
    reference: str | None = None
    kept: dict[str, Any] | None = None
    place: dict[str, Any] | None = None
    start: str = ""

    def __repr__(self) -> str:
        """The text of which a bookmark has a digest."""
        more = f"{self.kept or ''}{self.start}{(self.place or {}).get('id', '')}"
        return f"_Input(source={self.source!r}, reference={self.reference!r}){more}"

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
        LongTextOptions,
        ConstraintOptions,
        *LOADING_GROUPS,
        EngineOptions,
        LanguageOptions,
    ]


@dataclass(frozen=True)
class GenerateConfig:
    """The resolved options of `generate`, but for those whose defaults are the model's."""

    own: GenerateOptions
    reading: ReadOptions
    source: SourceOptions
    languages: LanguageOptions
    loading: LoadConfig


@configurable(option_groups, argument("data", "file"))
def generate(data: str | PathLike[str] | None = None, **options: Any) -> None:
    """Takes the options of `lmkit generate`, and writes to `output` or standard output."""
    flags = with_format_of_output(parse_flags(options, option_groups(), "generate"), "jsonl")
    config, folder = _resolved(data, flags)
    own, loading = config.own, config.loading
    # With --input, as for fairseq-interactive, the data only supplies a dictionary.
    stored = folder if "input" not in flags else None
    files = [] if stored else find_files([own.input])
    folders = loading.paths + ([folder.path] if folder else [])
    # A folder of documents can go to a folder of files.
    to_files = own.format == "jsonl" and Path(own.input).is_dir() and names_a_folder(own.output)
    if to_files:
        refuse(
            {"format", "nbest", "keep_column", "overwrite"} & flags.keys(), "a folder as --output"
        )
    form = "files" if to_files else own.format
    opened = shared_output("generate", loading.device, own, form, files, folders)
    with opened as (workers, output):
        model, bookmark = open_model(loading, folder), output.bookmark
        if isinstance(folder, FairseqData) and not model.bundle.languages:
            flags = {**flags, "source_lang": None, "target_lang": None}  # They chose its files.
        protocol = upgrades.protocol_of(stored) if stored else {}
        protocol |= {"long_texts": "cut"} if config.reading.dataset else {}
        search = model.generation_config({**protocol, **flags})
        if (stored or own.format == "fairseq") and search.long_texts != "cut":
            search = replace(search, long_texts="whole")  # Each line is one run of tokens.
        log.info("%s on %s: %s", model.name, model.placement, search)

        kept, with_nbest = KeptColumns(own.keep_column), "nbest" in flags
        inputs = (
            _stored(stored, own.gen_subset, model) if stored else _read(config, model, search, kept)
        )
        limits = own.window(files == [STDIN], model.placement)
        rest = bookmark.remaining(inputs, _bookmark_settings(model, search, own, with_nbest))
        done = workers.on_rank_0(lambda: bookmark.done)
        windows = in_windows(islice(rest, done - bookmark.done, None), _Input.size, *limits)
        # Whoever types, or sets the size of a window, may be waiting for each one's answers.
        most_open = 1 if own.buffer_size or limits[0] == 1 else _MOST_OPEN_WINDOWS
        answered = workers.interleave(_answered(windows, done, model, search, workers, most_open))
        for lines in _lines(answered, model, search, own, with_nbest, bookmark, kept):
            output.write(lines)
        output.finish()
        log.info("answered %s inputs", f"{bookmark.done:,}")
        report_cuts(bookmark.tallies, bookmark.done)
        if search.glossary and not bookmark.tallies["with_terms"]:
            log.warning("no input has any of the --terms; their first column is the source's")


def _resolved(
    data: str | PathLike[str] | None, flags: Flags
) -> tuple[GenerateConfig, DataFolder | None]:
    """The options, with any that contradict each other refused, and any data folder."""
    config = resolve(GenerateConfig, flags)
    own, dataset, has_input = config.own, config.reading.dataset, "input" in flags
    if has_input and "format" not in flags and (names_a_folder(own.output) or not own.whole_files):
        inputs = Inputs(config.reading, (own.input,), has_documents=True)
        own = (
            replace(own, format="jsonl") if any(map(inputs.place_in_folder, inputs.files)) else own
        )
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
    if (way := flags.get("long_texts")) in ("windows", "sentences") and (
        is_stored or own.format == "fairseq"
    ):
        raise LmkitError(f"--long-texts {way} reads text from --input, and writes text or jsonl")
    if own.whole_files:
        refuse(set(given(flags, SourceOptions)) - {"encoding"}, "--whole-files")
    return replace(config, own=own), folder


def _bookmark_settings(
    model: LoadedModel, search: GenerationConfig, own: GenerateOptions, with_nbest: bool
) -> Iterator[str]:
    """All that decides the outputs, as the text that a bookmark stores, for each kind of digest."""
    form = f"{own.format!r}, {own.remove_bpe!r}, {with_nbest}"
    # An earlier release had no word for its default.
    ways = [f", {search.long_texts}", *[""] * (search.long_texts in (None, "cut"))]
    for digests in zip(*map(upgrades.digests_of, (model.bundle, *model.others)), strict=True):
        for way in ways:
            yield f"[{list(digests), model.placement.precision}, {search.identity()}, {form}{way}]"


def _answered(
    windows: Iterator[list[_Input]],
    done: int,
    model: LoadedModel,
    search: GenerationConfig,
    workers: Workers,
    most_open: int,
) -> Iterator[tuple[list[_Input], _Answers]]:
    """This worker's share of the windows."""

    def begun(window: list[_Input], start: int) -> tuple[list[_Input], Generation]:
        sources, starts = [each.source for each in window], [each.start for each in window]
        return window, model.generation(sources, search, start, starts)

    every, counted = tee(windows)
    numbered = zip(every, accumulate(map(len, counted), initial=done), strict=False)
    own = starmap(begun, islice(numbered, workers.rank, None, workers.world_size))
    scheduler = model.engine.scheduler
    assert scheduler
    for window, generation in finished_in_order(own, scheduler, most_open, done, workers.is_rank_0):
        found = generation.outputs([request.outputs for request in generation.requests])
        yield window, _Answers([x.ids[0] for x in generation.documents], found, generation.cuts)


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

    # Where there is one input, its lines cannot be taken for those of others.
    fairseq, is_alone = None, own.whole_files and not Path(own.input).is_dir()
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
                keeps_layout = is_alone and _is_by_sentence(each.source, model, search)
                lines.append(outputs[0].text if keeps_layout else on_one_line(outputs[0].text))
            else:
                record = _record(outputs, with_nbest) | (each.place or {})
                lines.append(as_json(kept.beside(record, each.kept or {})))
        yield lines
        bookmark.advance(window)
    if own.format == "fairseq":
        yield (fairseq or fairseq_for([])).closing(own.gen_subset, search.beam)


def _read(
    config: GenerateConfig, model: LoadedModel, search: GenerationConfig, kept: KeptColumns
) -> Iterator[_Input]:
    def as_source(document: str) -> str:
        """Only a translation keeps a file's layout, as the texts of other tasks have none."""
        is_kept = model.generative_task.continues or _is_by_sentence(document, model, search)
        return document if is_kept else " ".join(document.split())

    own, columns = config.own, tuple(model.bundle.metadata.columns)
    inputs = Inputs(
        config.reading, (own.input,), answers="ignored", trained_columns=columns, has_documents=True
    )
    if own.whole_files:
        is_folder = Path(own.input).is_dir()
        for path in inputs.files:
            text = read_document(path, config.reading.encoding)
            place = {"id": path.relative_to(own.input).as_posix()} if is_folder else None
            cells = kept.of_row(["file", "text"], [str(path), text])
            yield _Input(as_source(text), kept=cells, place=place)
        return
    column, warned = config.source.prefix_column, model.generative_task.continues
    rows = (
        read_starts(inputs, column) if column else zip(read_side(inputs, targets=False), repeat(""))
    )
    for text, start in rows:
        is_odd = not (text.strip() or inputs.document or _is_by_sentence(text, model, search))
        if is_odd and not warned and (warned := True):
            log.warning("each line is an input, even an empty one; see --whole-files")
        source = as_source(text) if inputs.document else text
        yield _Input(source, kept=kept.of_latest(inputs, text), place=inputs.place, start=start)


def _is_by_sentence(source: Any, model: LoadedModel, search: GenerationConfig) -> bool:
    return long_texts_for(source, model.generative_task, search) == "sentences"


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
