"""Apply a fine-tuned model to a file, or take embeddings, features or fillings from any model."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.loading.runner import LOADING_GROUPS, Runner
from lmkit.options import UserOptions, option, refuse
from lmkit.readers.datasets import dataset_of
from lmkit.readers.inputs import Inputs, ReadOptions
from lmkit.readers.lines import STDIN
from lmkit.readers.windows import in_windows
from lmkit.tasks.roles import Predicting, Prediction, predicting_tasks
from lmkit.writers.output import StreamOptions, open_output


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
    own.check_output(inputs.files)
    runner = Runner(given)
    task = runner.predicting_task(own.task, given)
    given.finish(f"predicting with --task {task.name}")
    used = ("encoding", *task.schema.read_options)
    refuse([name for name in given.among(ReadOptions) if name not in used], f"--task {task.name}")
    if own.format != "jsonl" and task.name not in _SUBMITTED[own.format]:
        raise LmkitError(
            f"--format {own.format} is for --task {' or '.join(_SUBMITTED[own.format])}"
        )
    trained_for = runner.bundle.trained_for
    if task.name == trained_for.task:
        inputs.options = replace(reading, dataset=reading.dataset or trained_for.dataset)
        inputs.trained_columns = tuple(trained_for.columns)

    limits, schema = own.window(inputs.files == [STDIN], runner.placement), task.schema
    windows = in_windows(schema.read(inputs), schema.size, *limits, schema.can_start_window)
    results = _results(runner.build_engine(), task, windows)
    with open_output(own.output) as write:
        if own.format == "squad":
            answers = {each["id"]: each["answer"] for _, found in results for each in found}
            write([json.dumps(answers, ensure_ascii=False, indent=0)])
            return
        for number, (records, found) in enumerate(results):
            if own.format == "jsonl":
                write(
                    json.dumps(each, ensure_ascii=False, default=np.ndarray.tolist)
                    for each in found
                )
            else:
                write(["index\tprediction"] * (number == 0) + _glue_lines(records, found, inputs))


_SUBMITTED = {"glue": ("classification", "regression"), "squad": ("span-qa",)}


def _results(
    engine: Engine, task: Predicting, windows: Iterable[list[Any]]
) -> Iterator[tuple[list[Any], list[Prediction]]]:
    done = 0
    for block in windows:
        with progress.track("predicting", done=done):
            found = task.predict_records(block, engine)
        yield block, found
        done += len(block)


def _glue_lines(records: list[Any], found: list[Prediction], inputs: Inputs) -> list[str]:
    # GLUE's server refuses a similarity outside the scale of STS-B.
    low, high = (
        (0, 5) if dataset_of(inputs.options.dataset).submission == "STS-B" else (-np.inf, np.inf)
    )
    answers = [
        each["label"] if "label" in each else f"{np.clip(each['value'], low, high):.3f}"
        for each in found
    ]
    return [f"{record.id}\t{answer}" for record, answer in zip(records, answers, strict=True)]
