"""Score outputs against references, or take a model's perplexity."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

from lmkit.errors import LmkitError, unknown
from lmkit.loading.locate import load_bundle
from lmkit.loading.runner import LOADING_GROUPS, Runner
from lmkit.metrics.base import Metric, make_metric
from lmkit.metrics.significance import p_values
from lmkit.options import UserOptions, option, refuse
from lmkit.progress import log
from lmkit.readers.column_names import folded
from lmkit.readers.datasets import DATASETS, NO_CONSENSUS, dataset_of
from lmkit.readers.inputs import Inputs, ReadOptions
from lmkit.readers.lines import name_of
from lmkit.readers.pairs import read_side
from lmkit.readers.results import first_field, read_results
from lmkit.registry import canonical, metrics

_PERPLEXITY = "perplexity"
_HOW_TO_SCORE = "pipe a model's `lmkit predict` or `generate` into `lmkit score --ref FILE`"
_FOR_PREDICTIONS = {
    "label": ("accuracy",),
    "choice": ("accuracy",),
    "value": ("pearson", "spearman"),
    "words": ("entity-f1",),
    "answer": ("squad",),
}
_READING = {
    "text": ("target_column", "header"),
    "label": ("label_column", "header"),
    "value": ("label_column", "header"),
    "tags": ("text_column", "label_column"),
    "answer": (),
}


@dataclass(frozen=True)
class ScoreOptions:
    """What to score"""

    metric: tuple[str, ...] = option(
        (),
        "Repeatable; `lmkit inspect` lists them. Default: the --dataset's, "
        "perplexity with --model, what suits `predict`'s output, else bleu.",
    )
    sys: tuple[str, ...] = option(
        ("-",), "The outputs; - is standard input. Twice: compare two systems.", aliases=("-s",)
    )
    ref: tuple[str, ...] = option((), "References. Repeatable.", aliases=("-r",))
    input: str | None = option(None, "For perplexity: the text, or the inputs for --ref.")
    trials: int = option(
        10_000, "Of the paired test that compares two systems.", minimum=1, maximum=10_000_000
    )


def option_groups() -> list[type]:
    own = [kind.Options for kind in metrics.entries().values()]
    return [ScoreOptions, ReadOptions, *own, *LOADING_GROUPS]


def score(**options: Any) -> dict[str, Any]:
    """Takes the options of `lmkit score`, and returns what `--json` prints."""
    given = UserOptions(options)
    own, reading = given.take(ScoreOptions), given.take(ReadOptions)
    names = [canonical(name) for each in own.metric for name in each.split(",")]
    if _PERPLEXITY in names or (not names and (own.input or "model" in given.values)):
        if len(names) > 1 or len(own.ref) > 1 or not own.input:
            raise LmkitError("perplexity is taken alone, of --input, or of one --ref given --input")
        refuse({"sys", "trials"} & given.values.keys(), "perplexity")
        return _perplexity(own, reading, given)
    refuse({"input"} & given.values.keys(), f"any metric but perplexity; {_HOW_TO_SCORE}")
    if not own.ref or len(own.sys) > 2:
        raise LmkitError("name the references with --ref, and one or two systems with --sys")
    if canonical(reading.dataset or "") == "glue":
        refuse(
            given.values.keys() - {"dataset", "sys", "ref", "encoding"}, "the overall GLUE score"
        )
        return _glue(own, reading)
    chosen = [_metric(name, given) for name in names or _usual_metrics(own, reading)]
    used = {"encoding", "input_format", "dataset"}.union(
        *(_READING[metric.compares] for metric in chosen)
    )
    refuse([name for name in given.among(ReadOptions) if name not in used], "these metrics")
    given.finish("these metrics")
    return _compare(chosen, own, reading)


def _usual_metrics(own: ScoreOptions, reading: ReadOptions) -> tuple[str, ...]:
    known = dataset_of(reading.dataset).metrics
    return known or _FOR_PREDICTIONS.get(first_field(own.sys[0]), ("bleu",))


def _metric(name: str, given: UserOptions) -> Metric:
    try:
        kind = metrics[name]
    except LmkitError:
        raise unknown("--metric", name, sorted([*metrics.entries(), _PERPLEXITY])) from None
    return make_metric(kind, given, load_bundle)


def _perplexity(own: ScoreOptions, reading: ReadOptions, given: UserOptions) -> dict[str, Any]:
    files, runner = Inputs(reading, (str(own.input),)), Runner(given)
    given.finish("perplexity")
    if not runner.task.generates():
        raise LmkitError(f"{runner.name} has no perplexity; {_HOW_TO_SCORE}")
    inputs = list(read_side(files, targets=False))
    targets = read_results(own.ref[0], "text", reading, gold=True) if own.ref else None
    if targets is not None:
        _require_equal({str(own.input): inputs, own.ref[0]: targets})
    return runner.perplexity(inputs, targets, runner.build_engine())


def _compare(chosen: list[Metric], own: ScoreOptions, reading: ReadOptions) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    read = {
        kind: _aligned(kind, own, reading) for kind in dict.fromkeys(m.compares for m in chosen)
    }
    for metric in chosen:
        systems, references = read[metric.compares]
        first, *second = (metric.statistics(outputs, references) for outputs in systems)
        found: dict[str, Any] = metric.summarise(first)
        if clash := found.keys() & scores.keys():
            raise LmkitError(
                f"two of these metrics have a score named {min(clash)}; take them one at a time"
            )
        for other in second:
            theirs, chance = metric.summarise(other), p_values(metric, first, other, own.trials)
            sides = {"": found, "_second": theirs, "_p_value": chance}
            found = {key + ending: side[key] for key in found for ending, side in sides.items()}
        scores |= found | metric.notes()
    return scores


def _aligned(
    kind: str, own: ScoreOptions, reading: ReadOptions
) -> tuple[list[list[Any]], list[list[Any]]]:
    """Each system's outputs, and the references for each output."""
    golds = [read_results(name, kind, reading, gold=True) for name in own.ref]
    systems = [read_results(name, kind, reading, gold=False) for name in own.sys]
    if not golds[0]:
        raise LmkitError(f"{own.ref[0]} holds no references")
    if kind == "answer":
        answers = {identifier: texts for gold in golds for identifier, texts in gold.items()}
        ordered = [_by_id(name, each, answers) for name, each in zip(own.sys, systems, strict=True)]
        return ordered, list(answers.values())
    # One file can be both, and be read in two ways.
    names = [*own.sys, *(f"{name} as --ref" if name in own.sys else name for name in own.ref)]
    files = dict(zip(names, [*systems, *golds], strict=True))
    _require_equal(files)
    references = [list(each) for each in zip(*golds, strict=True)]
    if kind == "tags":
        for number, sentence in enumerate(zip(*files.values(), strict=True), 1):
            _require_equal(dict(zip(files, sentence, strict=True)), f"words in sentence {number}")
    if kind == "label":
        return _labelled_only(systems, references, own, reading)
    return systems, references


def _labelled_only(
    systems: list[list[str]], references: list[list[str]], own: ScoreOptions, reading: ReadOptions
) -> tuple[list[list[Any]], list[list[Any]]]:
    spelling: dict[str, str] = {}
    references = [[spelling.setdefault(folded(g), g) for g in golds] for golds in references]
    labels = set(spelling.values())
    unlabelled = {"", NO_CONSENSUS} if "entailment" in labels else {""}
    kept = [number for number, golds in enumerate(references) if golds[0] not in unlabelled]
    if not kept:
        raise LmkitError(f"{own.ref[0]} holds no labels")
    if left_out := len(references) - len(kept):
        log.warning("%d rows of %s have no label, and are not scored", left_out, own.ref[0])
    systems = [[spelling.get(folded(label), label) for label in each] for each in systems]
    for name, outputs in zip(own.sys, systems, strict=True):
        if len(set(outputs)) > 1 and not labels & set(outputs):
            raise LmkitError(
                f"{name} has labels such as {outputs[0]!r}, "
                f"but {own.ref[0]} has {references[kept[0]][0]!r}"
            )
    outputs_kept = [[outputs[number] for number in kept] for outputs in systems]
    return outputs_kept, [references[number] for number in kept]


def _by_id(name: str, outputs: dict[str, str], answers: dict[str, list[str]]) -> list[str | None]:
    if missing := len(answers.keys() - outputs.keys()):
        log.warning(
            "%s has no answer for %d of %d questions; those score 0", name, missing, len(answers)
        )
    if extra := len(outputs.keys() - answers.keys()):
        log.warning("%s answers %d questions that are not in the references", name, extra)
    return [outputs.get(identifier) for identifier in answers]


def _require_equal(files: dict[str, Any], what: str = "records") -> None:
    if len({len(each) for each in files.values()}) > 1:
        sizes = " and ".join(
            f"{name_of(Path(name))} has {len(each):,}" for name, each in files.items()
        )
        raise LmkitError(f"the files must have equally many {what}, but {sizes}")


def _glue(own: ScoreOptions, reading: ReadOptions) -> dict[str, Any]:
    """The mean over nine tasks, of the mean of each task's scores."""
    scores: dict[str, float] = {}
    by_task: dict[str, list[float]] = {}
    if len(own.sys) > 1 or len(own.ref) > 1 or not Path(own.sys[0]).is_dir():
        raise LmkitError(
            "for --dataset glue, --sys is a folder of predictions and --ref is GLUE's folder"
        )
    files = {path.stem.lower(): path for path in Path(own.sys[0]).iterdir()}
    for name, dataset in DATASETS.items():
        if not dataset.submission:
            continue
        short = name.removeprefix("glue/")
        if not (outputs := files.get(dataset.submission.lower()) or files.get(short)):
            raise LmkitError(f"{own.sys[0]} has neither {dataset.submission}.tsv nor {short}.jsonl")
        one = replace(own, sys=(str(outputs),), ref=(str(Path(own.ref[0], dataset.dev_file)),))
        official = dataset.metrics[:1] if short == "cola" else dataset.metrics
        found = _compare(
            [metrics[each]() for each in official], one, replace(reading, dataset=name)
        )
        scores |= {f"{short}/{key}": found[key] for key in official}
        by_task.setdefault(short.removesuffix("-mm"), []).extend(found[key] for key in official)
    return scores | {"glue": mean(map(mean, by_task.values()))}
