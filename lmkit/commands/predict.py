"""Apply a fine-tuned model to a file, or take embeddings, features or fillings from any model."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.loading.runner import LOADING_GROUPS, Runner
from lmkit.options import UserOptions, names, option, refuse
from lmkit.progress import log
from lmkit.readers.datasets import dataset_of
from lmkit.readers.inputs import EMPTY_ROWS, EncodingOptions, Inputs, ReadOptions
from lmkit.readers.lines import STDIN, as_cell
from lmkit.readers.windows import in_windows
from lmkit.tasks.roles import Predicting, Prediction, predicting_tasks
from lmkit.training.workers import Workers
from lmkit.writers.options import StreamOptions
from lmkit.writers.shared import shared_output


@dataclass(frozen=True)
class PredictOptions(StreamOptions):
    """Input and output"""

    task: str | None = option(
        None, "Default: the model's own. Also fill-mask, embedding, features."
    )
    format: Literal["jsonl", "glue", "squad"] = option(
        "jsonl", "The last two are the benchmarks' submission formats."
    )


def option_groups() -> list[type]:
    own = [task.PredictOptions for task in predicting_tasks().values()]
    return [PredictOptions, ReadOptions, *LOADING_GROUPS, *own]


def predict(**options: Any) -> None:
    """Takes the options of `lmkit predict`, and writes to `output` or standard output."""
    given = UserOptions(options)
    own, reading = given.take(PredictOptions), given.take(ReadOptions)
    inputs = Inputs(reading, (own.input,), answers="ignored")
    with shared_output("predict", given, own, own.format, inputs.files) as (workers, output):
        runner = Runner(given)
        task = runner.predicting_task(own.task, given)
        given.finish(f"predicting with --task {task.name}")
        used = (*names(EncodingOptions), *task.schema.read_options)
        refuse([x for x in given.among(ReadOptions) if x not in used], f"--task {task.name}")
        if own.format != "jsonl" and task.name not in _SUBMITTED[own.format]:
            fitting = " or ".join(_SUBMITTED[own.format])
            raise LmkitError(f"--format {own.format} is for --task {fitting}")
        inputs = runner.with_models_reading(inputs, task)
        limits = own.window(inputs.files == [STDIN], runner.placement)
        results = _results(runner.build_engine(), task, inputs, limits, workers)
        for lines in _formatted(results, own.format, inputs):
            output.write(lines)
        output.finish()


_SUBMITTED = {"glue": ("classification", "regression"), "squad": ("span-qa",)}


def _results(
    engine: Engine, task: Predicting, inputs: Inputs, limits: tuple[int, float], workers: Workers
) -> Iterator[tuple[list[Any], list[Prediction]]]:
    """Once a row has been skipped, results no longer match rows by their order, so they say."""
    lines: deque[int] = deque()

    def records() -> Iterator[Any]:
        for record in task.schema.read(inputs):
            lines.append(inputs.line)
            yield record

    def answer(item: tuple[list[Any], list[int]]) -> list[Prediction]:
        window, places = item
        with progress.track("predicting", done=done, shown=workers.is_first):
            found = task.predict_records(window, engine)
        return (
            [each | {"line": n} for each, n in zip(found, places, strict=True)] if places else found
        )

    def placed(window: list[Any]) -> tuple[list[Any], list[int]]:
        places = [lines.popleft() for _ in window]
        return window, places if inputs.counts[EMPTY_ROWS] else []

    done = 0
    windows = in_windows(records(), task.schema.size, *limits, task.schema.can_start_window)
    for (window, _), found in workers.in_turns(answer, map(placed, windows)):
        yield window, found
        done += len(window)


def _formatted(
    results: Iterable[tuple[list[Any], list[Prediction]]], form: str, inputs: Inputs
) -> Iterator[list[str]]:
    if form == "squad":
        answers = {each["id"]: each["answer"] for _, found in results for each in found}
        yield [json.dumps(answers, ensure_ascii=False, indent=0)]
        return
    for number, (records, found) in enumerate(results):
        if form == "jsonl":
            yield [json.dumps(x, ensure_ascii=False, default=np.ndarray.tolist) for x in found]
        else:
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
