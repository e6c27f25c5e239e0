"""Apply a fine-tuned model to a file, or take embeddings, features or fillings from any model."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.hub_sets import split_address
from lmkit.io.readers.inputs import EncodingOptions, Inputs, ReadOptions, SplitOptions
from lmkit.io.readers.lines import STDIN, as_cell
from lmkit.io.readers.windows import in_windows
from lmkit.io.writers.forms import as_json, csv_lines, flat
from lmkit.io.writers.kept import KeptColumns
from lmkit.io.writers.options import DistributedStreamOptions
from lmkit.io.writers.output import with_format_of_output
from lmkit.io.writers.shared import shared_output
from lmkit.options import given, names, option, parse_flags, refuse, resolve
from lmkit.pipeline.loaded_model import LOADING_GROUPS, LoadConfig, LoadedModel, open_model
from lmkit.pipeline.prediction import read_as_in_training
from lmkit.progress import log
from lmkit.runtime.distributed import Workers
from lmkit.tasks.base import Prediction, Task
from lmkit.tasks.catalogue import predicting_tasks
from lmkit.tasks.common.cut_notices import CutTally, report_cut_tally, tallying_cuts


@dataclass(frozen=True)
class PredictOptions(DistributedStreamOptions):
    """Input and output"""

    task: str | None = option(
        None,
        "Default: the model's own. Also fill-mask, embedding, features, zero-shot "
        "and zero-shot-choice.",
    )
    format: Literal["jsonl", "csv", "glue", "squad"] = option(
        "jsonl",
        "glue and squad are for submitting. An --output named *.csv gets CSV, and one named *.npy "
        "gets embeddings as an array.",
    )


def option_groups() -> list[type]:
    own = [task.PredictOptions for task in predicting_tasks().values()]
    return [PredictOptions, ReadOptions, SplitOptions, *LOADING_GROUPS, *own]


@dataclass(frozen=True)
class PredictConfig:
    """The resolved options of `predict`, but for the task's, whose defaults are the model's."""

    own: PredictOptions
    reading: ReadOptions
    split: SplitOptions
    loading: LoadConfig


@configurable(option_groups)
def predict(**options: Any) -> None:
    """Takes the options of `lmkit predict`, and writes to `output` or standard output."""
    flags = with_format_of_output(parse_flags(options, option_groups(), "predict"), "csv")
    config = resolve(PredictConfig, flags)
    own, loading = config.own, config.loading
    if split := config.split.split:
        refuse({"input"} & flags.keys(), "--split")
        own = replace(own, input=split_address(config.reading.dataset, split, "--input"))
    inputs = Inputs(config.reading, (own.input,), answers="ignored", has_documents=True)
    protocol = {"long_texts": "cut"} if config.reading.dataset else {}
    form = "npy" if own.output.lower().endswith(".npy") and "format" not in flags else own.format
    opened = shared_output("predict", loading.device, own, form, inputs.files, loading.paths)
    with opened as (workers, output):
        model = open_model(loading)
        task = model.predicting_task(own.task, {**protocol, **flags})
        of_tasks = given(flags, *(kind.PredictOptions for kind in predicting_tasks().values()))
        unused = [name for name in of_tasks if name not in names(task.PredictOptions)]
        refuse(unused, f"predicting with --task {task.name}")
        used = (*names(EncodingOptions), *task.schema.read_options)
        refuse([x for x in given(flags, ReadOptions) if x not in used], f"--task {task.name}")
        if fitting := _ONLY_FOR.get(form):
            named = "an --output named *.npy" if form == "npy" else f"--format {form}"
            if task.name not in fitting:
                raise LmkitError(f"{named} is for --task {' or '.join(fitting)}")
            refuse({"keep_column", "min_precision"} & flags.keys(), named)
        inputs = read_as_in_training(inputs, task)
        limits = own.window(inputs.files == [STDIN], model.placement)
        results = _results(model, task, inputs, own, limits, workers)
        if form == "npy":
            output.write_array(_vectors(found) for _, found in results)
        else:
            for lines in _formatted(results, own, inputs):
                output.write(lines)
        output.finish()


_ONLY_FOR = {"glue": ("classification", "regression"), "squad": ("span-qa",), "npy": ("embedding",)}


def _results(
    model: LoadedModel,
    task: Task,
    inputs: Inputs,
    own: PredictOptions,
    limits: tuple[int, float],
    workers: Workers,
) -> Iterator[tuple[list[Any], list[Prediction]]]:
    """Once a row has been skipped, results no longer match rows by their order, so they say."""
    origins: deque[tuple[int, str | None, dict[str, Any]]] = deque()
    kept = KeptColumns(own.keep_column)

    def text_of(record: Any) -> str:
        return getattr(record, "text", None) or " ".join(task.schema.texts(record))

    def records() -> Iterator[Any]:
        for record in task.schema.read(inputs):
            columns = kept.of_latest(inputs, text_of(record)) if own.keep_column else {}
            origins.append((inputs.line, inputs.document, columns))
            yield record

    done, unsure, cuts, names_lines = 0, 0, CutTally(), False

    def answer(item: tuple[list[Any], Any, bool]) -> tuple[list[Prediction], CutTally]:
        with (
            progress.track("predicting", done=done, shown=workers.is_rank_0),
            tallying_cuts() as cut,
        ):
            return model.predict_records(task, item[0]), cut

    def placed(window: list[Any]) -> tuple[list[Any], Any, bool]:
        nonlocal names_lines
        is_full = len(window) >= limits[0] or sum(map(task.schema.size, window)) >= limits[1]
        # A table's header has to have the column before any row needs it.
        if own.format == "csv" and not done and is_full and inputs.row and not inputs.document:
            names_lines = _may_skip_rows(task, inputs)
        return window, [origins.popleft() for _ in window], names_lines or "line" in inputs.place

    windows = in_windows(records(), task.schema.size, *limits, task.schema.can_start_window)
    for (window, places, has_gaps), (found, cut) in workers.map_stream(
        answer, map(placed, windows)
    ):
        shown = map(flat, found) if own.format == "csv" else found
        yield (
            window,
            [
                kept.beside(
                    ({"id": name} if name else {}) | result | ({"line": line} if has_gaps else {}),
                    columns,
                )
                for result, (line, name, columns) in zip(shown, places, strict=True)
            ],
        )
        done += len(window)
        unsure += sum(result.get("label", "") is None for result in found)
        cuts.update(cut)
    log.info("answered %s inputs", f"{done:,}")
    if getattr(task.predict_options, "min_precision", None):
        share = unsure / max(done, 1)
        log.warning(f"{unsure:,} of them ({share:.1%}) have no label, and need a person's check")
    report_cut_tally(cuts)


def _may_skip_rows(task: Task, inputs: Inputs) -> bool:
    """Files are read ahead to find out. A pipe cannot be."""
    if not all(path.is_file() for path in inputs.files):
        return True
    ahead = inputs.with_new_counts()
    with progress.quiet():
        return any("line" in ahead.place for _ in task.schema.read(ahead))


def _vectors(found: list[Prediction]) -> np.ndarray:
    if "embedding" not in found[0]:
        raise LmkitError("an --output named *.npy takes one text for each input, and not a pair")
    return np.array([each["embedding"] for each in found])


def _formatted(
    results: Iterable[tuple[list[Any], list[Prediction]]], own: PredictOptions, inputs: Inputs
) -> Iterator[list[str]]:
    if own.format == "squad":
        answers = {each["id"]: each["answer"] for _, found in results for each in found}
        yield [json.dumps(answers, ensure_ascii=False, indent=0)]
    elif own.format == "csv":
        yield from csv_lines((found for _, found in results), is_file=own.output != "-")
    elif own.format == "jsonl":
        yield from (list(map(as_json, found)) for _, found in results)
    else:
        for number, (records, found) in enumerate(results):
            yield ["index\tprediction"] * (number == 0) + _glue_lines(records, found, inputs)


def _glue_lines(records: list[Any], found: list[Prediction], inputs: Inputs) -> list[str]:
    # GLUE's server refuses a similarity outside the scale of STS-B.
    low, high = (
        (0, 5) if dataset_of(inputs.options.dataset).submission == "STS-B" else (-np.inf, np.inf)
    )
    if "values" in found[0]:
        raise LmkitError("--format glue has one value in a row, and this model gives several")
    answers = [
        each["label"] if "label" in each else f"{np.clip(each['value'], low, high):.3f}"
        for each in found
    ]
    rows = [(record.id, answer) for record, answer in zip(records, answers, strict=True)]
    if changed := [cell for row in rows for cell in row if as_cell(cell) != cell]:
        log.warning("--format glue writes a space for each tab or line break, as in %r", changed[0])
    return ["\t".join(map(as_cell, row)) for row in rows]
