"""Score outputs against references, or take a model's perplexity."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any

from lmkit.errors import LmkitError, unknown
from lmkit.io.configurable import configurable
from lmkit.io.readers.aligned import read_aligned, require_equal, trim_blank_ends
from lmkit.io.readers.datasets import DATASETS, dataset_of
from lmkit.io.readers.hub_sets import split_address
from lmkit.io.readers.inputs import Inputs, ReadOptions, SplitOptions
from lmkit.io.readers.pairs import read_side
from lmkit.io.readers.results import first_field, read_results
from lmkit.metrics.base import Metric
from lmkit.metrics.significance import p_values
from lmkit.options import Flags, flag, given, names, option, parse_flags, refuse, resolve
from lmkit.pipeline.loaded_model import LOADING_GROUPS, LoadConfig, make_metric, open_model
from lmkit.progress import log
from lmkit.registry import canonical, metrics
from lmkit.reports.classes import report_classes
from lmkit.tasks.generative import GenerativeTask

_PERPLEXITY, _PER_CLASS = "perplexity", "per-class"
_HOW_TO_SCORE = "pipe a model's `lmkit predict` or `generate` into `lmkit score --ref FILE`"
_FOR_PREDICTIONS = {
    "label": ("accuracy",),
    "choice": ("accuracy",),
    "value": ("pearson", "spearman"),
    "words": ("entity-f1",),
    "answer": ("squad",),
    "labels": ("micro-f1", "macro-f1"),
    "hits": ("retrieval",),
}
_READING = {
    "text": ("target_column", "header"),
    "label": ("label_column", "label_separator", "header"),
    "value": ("label_column", "header"),
    "tags": ("text_column", "label_column"),
    "answer": (),
    "labels": ("label_column", "label_separator", "header"),
    "hits": (),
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
        ("-",),
        "The outputs; - is standard input. Twice: compare two files.",
        aliases=("-s",),
        path="file",
    )
    ref: tuple[str, ...] = option((), "References. Repeatable.", aliases=("-r",), path="file")
    input: str | None = option(
        None, "For perplexity: the text, or the inputs for --ref.", path="file"
    )
    errors: int | None = option(
        None,
        "With per-class: list so many wrong labels or entities, most confident first.",
        minimum=1,
    )
    per_line: bool = option(False, "With perplexity: also give each line's log-probability.")
    source_lang: str | None = option(
        None, "With perplexity: the language of --input, for mBART and NLLB."
    )
    target_lang: str | None = option(None, "The same for --ref.")
    trials: int = option(
        10_000, "Of the paired test that compares two systems.", minimum=1, maximum=10_000_000
    )


def option_groups() -> list[type]:
    own = [kind.Options for kind in metrics.entries().values()]
    return [ScoreOptions, ReadOptions, SplitOptions, *own, *LOADING_GROUPS]


@configurable(option_groups)
def score(**options: Any) -> dict[str, Any]:
    """Takes the options of `lmkit score`, and returns what `--json` prints."""
    flags = parse_flags(options, option_groups(), "score")
    own, reading = resolve(ScoreOptions, flags), resolve(ReadOptions, flags)
    wanted = [canonical(name) for each in own.metric for name in each.split(",")]
    is_perplexity = _PERPLEXITY in wanted or (not wanted and (own.input or "model" in flags))
    if split := resolve(SplitOptions, flags).split:
        refuse({"input", "ref"} & flags.keys(), "--split")
        address = split_address(reading.dataset, split, "--ref")
        own = replace(own, input=address) if is_perplexity else replace(own, ref=(address,))
    if is_perplexity:
        if len(wanted) > 1 or len(own.ref) > 1 or not own.input:
            raise LmkitError("perplexity is taken alone, of --input, or of one --ref given --input")
        refuse({"sys", "trials", "errors"} & flags.keys(), "perplexity")
        for name in {"label_column", "label_separator", "layout"} & flags.keys():
            log.warning("%s has no effect on perplexity, which reads a text a line", flag(name))
        return _perplexity(own, reading, flags, bool(split))
    for_perplexity = {"input", "per_line", "source_lang", "target_lang"}
    refuse(for_perplexity & flags.keys(), f"any metric but perplexity; {_HOW_TO_SCORE}")
    if not own.ref or len(own.sys) > 2:
        raise LmkitError(
            "name the references with --ref or --split, and one or two systems with --sys"
        )
    if "trials" in flags and len(own.sys) == 1:
        log.warning("--trials has no effect on one system; give --sys twice to compare two")
    if canonical(reading.dataset or "") == "glue":
        refuse(flags.keys() - {"dataset", "sys", "ref", "encoding"}, "the overall GLUE score")
        return _glue(own, reading)
    wanted = wanted or ([_PER_CLASS] if own.errors else list(_usual_metrics(own, reading)))
    chosen = [_metric(name, flags) for name in wanted if name != _PER_CLASS]
    by_class = _kind_of_classes(chosen, own, reading) if _PER_CLASS in wanted or own.errors else ""
    kinds = [by_class, *(metric.compares for metric in chosen)]
    used = {"encoding", "input_format", "dataset"}.union(*(_READING[x] for x in kinds if x))
    used |= set(names(ScoreOptions, SplitOptions, *(metric.Options for metric in chosen)))
    refuse([x for x in flags if x not in used and not (chosen and x == "device")], "these metrics")
    return _compare(chosen, own, reading, by_class, adds_usual=not (own.metric or own.errors))


def _usual_metrics(own: ScoreOptions, reading: ReadOptions) -> tuple[str, ...]:
    known = dataset_of(reading.dataset).metrics
    return known or _suited_metrics(own) or ("bleu",)


def _suited_metrics(own: ScoreOptions) -> tuple[str, ...]:
    has_tags = first_field(own.ref[0]) == "words"
    return _FOR_PREDICTIONS.get(first_field(own.sys[0]) or "words" * has_tags, ())


def _kind_for(metric: Metric | type[Metric], own: ScoreOptions) -> str:
    """A classifier's one label is never split, even for a metric that takes several."""
    is_single = "label" in metric.also_compares and first_field(own.sys[0]) == "label"
    return "label" if is_single else metric.compares


def _kind_of_classes(chosen: list[Metric], own: ScoreOptions, reading: ReadOptions) -> str:
    if len(own.sys) > 1 or len(own.ref) > 1:
        raise LmkitError("--metric per-class takes one --sys and one --ref")
    usual = (metrics[name] for name in _usual_metrics(own, reading) if name != "bleu")
    kinds = {_kind_for(metric, own) for metric in chosen or usual} or {"label"}
    if not (fitting := kinds & {"label", "labels", "tags"}):
        raise LmkitError("--metric per-class and --errors are for labels and for tags")
    return max(fitting)


def _metric(name: str, flags: Flags) -> Metric:
    try:
        kind = metrics[name]
    except LmkitError:
        raise unknown(
            "--metric", name, sorted([*metrics.entries(), _PERPLEXITY, _PER_CLASS])
        ) from None
    return make_metric(kind, flags)


def _perplexity(
    own: ScoreOptions, reading: ReadOptions, flags: Flags, is_split: bool
) -> dict[str, Any]:
    refuse(given(flags, *(kind.Options for kind in metrics.entries().values())), "perplexity")
    files = Inputs(reading, (str(own.input),), answers="ignored")
    model = open_model(resolve(LoadConfig, flags))
    if not isinstance(model.task, GenerativeTask):
        raise LmkitError(f"{model.name} has no perplexity; {_HOW_TO_SCORE}")
    if is_split and not model.generative_task.continues:
        own = replace(own, ref=(str(own.input),))
    inputs = list(read_side(files, targets=False))
    targets = read_results(own.ref[0], "text", reading, gold=True) if own.ref else None
    sides = {str(own.input): inputs} | ({} if targets is None else {f"--ref {own.ref[0]}": targets})
    trim_blank_ends(sides)
    require_equal(sides)
    return model.score(inputs, targets, own.per_line, own.source_lang, own.target_lang)


def _read(kind: str, own: ScoreOptions, reading: ReadOptions) -> Any:
    """`--metric f1` is an easy guess for tags and for answers, whose F1 has another name."""
    suited = _suited_metrics(own)
    try:
        if suited == _FOR_PREDICTIONS["words"] and kind in ("label", "labels"):
            raise LmkitError(f"{own.sys[0]} holds words with their tags, and not labels")
        return read_aligned(kind, own.sys, own.ref, reading, bool(own.errors))
    except LmkitError as error:
        if not suited or metrics[suited[0]].compares == kind:
            raise
        advice = f"Outputs of this kind are usually scored with --metric {','.join(suited)}"
        raise LmkitError(f"{error}. {advice}") from error


def _compare(
    chosen: list[Metric],
    own: ScoreOptions,
    reading: ReadOptions,
    by_class: str = "",
    adds_usual: bool = False,
) -> dict[str, Any]:
    """`by_class` is the kind of result to report on for each class.

    With `adds_usual`, labels also get the metrics that their scores and their gaps call for.
    """
    scores: dict[str, Any] = {}
    kind_of = {metric: _kind_for(metric, own) for metric in chosen}
    kinds = dict.fromkeys([*kind_of.values(), *filter(None, [by_class])])
    read = {kind: _read(kind, own, reading) for kind in kinds}
    if adds_usual and (labels := [x for each in read.get("label", [[]])[0] for x in each]):
        has_scores = all(label.confidence is not None for label in labels)
        wanted = ["calibration-error"] * has_scores + ["coverage"] * (has_scores and "" in labels)
        kind_of |= {metrics[name](): "label" for name in wanted}
    if len(own.sys) > 1:
        log.warning(
            "the p-values compare these two outputs, and not the methods behind them: two seeds "
            "of one setting can differ too. To compare methods, see --sweep and `lmkit inspect`"
        )
    for metric, kind in kind_of.items():
        systems, references, _ = read[kind]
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
        notes = metric.notes()
        if len(kind_of) == 1:  # With no other metric beside it, a signature needs no name.
            notes = {re.sub(r"\w+_signature", "signature", name): x for name, x in notes.items()}
        scores |= found | notes
    return scores | (report_classes(by_class, read[by_class], own.errors) if by_class else {})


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
