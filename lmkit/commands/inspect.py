"""Look at the names that lmkit knows, a data folder's examples, a model, runs or a sweep."""

import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lmkit.checkpoints import upgrades
from lmkit.checkpoints.loading import DEFAULT_DATA, load_bundle, open_data
from lmkit.checkpoints.model_folder import DEFAULT_SAVE_DIR
from lmkit.data.sizes import order_of
from lmkit.data.store import MANIFEST, DataFolder
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.readers.datasets import DATASETS
from lmkit.io.writers.forms import as_json
from lmkit.kernels.cpu import native
from lmkit.models.building import family_of, meta_model
from lmkit.models.draft import Draft
from lmkit.models.family import Family
from lmkit.models.languages import LanguageOptions
from lmkit.models.model import EncoderDecoder
from lmkit.models.sizes import resized
from lmkit.options import Flags, argument, given, option, parse_flags, refuse, resolve
from lmkit.registry import architectures, criteria, families, metrics, noises, tasks
from lmkit.reports.provenance import show_lineage
from lmkit.reports.report import Report
from lmkit.reports.runs import RunOptions, holds_runs, show_runs
from lmkit.reports.show_examples import show_example
from lmkit.tasks.catalogue import predicting_tasks, trainable_tasks
from lmkit.tasks.schema import TEXT, schema_of
from lmkit.training.preparation import fit_to_data
from lmkit.training.run_folder import METRICS


@dataclass(frozen=True)
class ExampleOptions:
    """A data folder's examples"""

    task: str | None = option(None, "Default: the architecture's objective, or the data's task.")
    arch: str | None = option(None, "Lay them out for this architecture.", aliases=("-a",))
    model: str | None = option(None, "Or for this model.", path="model")
    split: str | None = option(None, "Default: the first one.")
    examples: int = option(3, "How many to show.", minimum=0, maximum=100_000)
    seed: int = option(
        1, "The run's seed. The examples are its first ones.", minimum=0, maximum=2**63 - 1
    )


def option_groups() -> list[type]:
    return [ExampleOptions, *(task.Options for task in trainable_tasks().values()), RunOptions]


@configurable(option_groups, argument("targets", "model", repeated=True))
def inspect(
    targets: str | PathLike[str] | Iterable[str | PathLike[str]] = (), **options: Any
) -> Report:
    """Takes the options of `lmkit inspect`. Print the result to read it."""
    flags, report = parse_flags(options, option_groups(), "inspect"), Report()
    paths = [
        Path(each) for each in ([targets] if isinstance(targets, str | PathLike) else targets or ())
    ]
    own, flags = resolve(RunOptions, flags), {x: flags[x] for x in flags if x != "format"}
    if not paths and "model" in flags and not flags.keys() & {"task", "examples"}:
        paths, flags = [Path(flags["model"])], {x: flags[x] for x in flags if x != "model"}
    elif not paths and (flags or own.format != "text"):
        is_of_runs = given(flags, RunOptions) or own.format != "text"
        paths = [Path(DEFAULT_SAVE_DIR if is_of_runs else DEFAULT_DATA)]
    if not paths:
        _list_names(report)
    elif all(map(holds_runs, paths)):
        parse_flags(flags, [RunOptions], "runs")
        show_runs(report, paths, own)
    elif len(paths) > 1:
        stranger = next(path for path in paths if not holds_runs(path))
        raise LmkitError(f"only runs can be inspected together, and {stranger} has no {METRICS}")
    elif _holds_data(paths[0]) or given(flags, ExampleOptions):
        refuse(["format"] * (own.format != "text"), "a data folder")
        _show_data(report, open_data(paths[0], LanguageOptions()), flags)
    else:
        refuse([*flags, *["format"] * (own.format in ("csv", "markdown"))], "a model")
        _show_model(report, str(paths[0]))
    if own.format == "json":
        report.lines = [[(as_json(report.data), "")]]
    return report


def _holds_data(path: Path) -> bool:
    """A dictionary proves nothing, as the folder of a fairseq checkpoint has one too."""
    return (path / MANIFEST).is_file() or any(path.glob("*.idx")) or (path / "input0").is_dir()


def _list_names(report: Report) -> None:
    rows: dict[str, object] = {}
    for name, architecture in architectures.entries().items():
        config = architecture.config
        size = sum(weight.numel() for weight in meta_model(config, {}).parameters())
        layers = "+".join(str(n) for n in (config.layers, config.decoder_layers) if n)
        rows[name] = f"{layers:>5} layers, width {config.width:>4}, {size:>11,} parameters"
    report.heading("Model families, and the Hugging Face types that they load")
    report.table({name: _describe(family) for name, family in families.entries().items()})
    report.heading("Architectures (at the paper's vocabulary size, without heads)")
    report.table(rows)
    for title, pretraining in (("Pre-training tasks", True), ("Fine-tuning tasks", False)):
        report.heading(f"{title}, and their criteria")
        own = trainable_tasks(pretraining)
        report.table({name: ", ".join(task.criteria) for name, task in own.items()})
    anywhere = [name for name, task in predicting_tasks().items() if task.fits_any_model]
    lists = {
        "Tasks that predict with any model": anywhere,
        "Noises": noises.entries(),
        "Criteria": criteria.entries(),
        "Metrics": [*metrics.entries(), "perplexity", "per-class"],
        "Data sets": DATASETS,
    }
    for title, names in lists.items():
        report.heading(title)
        for line in textwrap.wrap(", ".join(sorted(names)), 76, break_on_hyphens=False):
            report.add(f"  {line}")
    report.heading("Kernels for inference on a CPU")
    report.add(f"  {native.description()}")


def _describe(family: type[Family]) -> str:
    stacks = "encoder-decoder" if issubclass(family.Body, EncoderDecoder) else "decoder"
    types = ", ".join(layout.model_type for layout in family.hf_layouts)
    return f"{'encoder' if family.is_encoder else stacks:<16} {types}"


def _show_model(report: Report, name: str) -> None:
    bundle = load_bundle(name)
    size = sum(weight.numel() for weight in bundle.model.parameters())
    report.heading(f"{name}: {size:,} parameters")
    report.table(asdict(bundle.config) | {"tokenizer": bundle.tokenizer.fingerprint})
    report.heading("Trained for")
    facts: dict[str, Any] = asdict(bundle.metadata) | {"origin": bundle.origin}
    for lengthy in ("words", "precision_curve"):
        facts["task_state"].pop(lengthy, None)
    report.table({name: value for name, value in facts.items() if value and name != "lineage"})
    show_lineage(report, bundle.metadata.lineage)
    report.data = {"parameters": size, "model": asdict(bundle.config), **facts}


def _show_data(report: Report, data: DataFolder, flags: Flags) -> None:
    options = resolve(ExampleOptions, flags)
    report.heading(f"{data.path}: for --task {data.task}, vocabulary of {len(data.tokenizer):,}")
    counts = {name: split["counts"].items() for name, split in data.splits.items()}
    report.table(
        {name: ", ".join(f"{n:,} {what}" for what, n in each) for name, each in counts.items()}
    )

    name = options.task or (None if data.task == TEXT else data.task)
    bundle = _bundle_for(options, name and tasks.resolve(name), data)
    name = tasks.resolve(name or family_of(bundle.config).objective)
    if name not in trainable_tasks() or type(tasks[name].schema) is not type(schema_of(data.task)):
        raise LmkitError(f"{data.path} was made for --task {data.task}, not {name}")
    if known := bundle.languages:
        bundle.reconfigure(**LanguageOptions().codes(known, data.languages))
    kind = tasks[name]
    flags = parse_flags(flags, [ExampleOptions, kind.Options], f"the examples of --task {name}")
    defaults = (kind.default_options(bundle), upgrades.protocol_of(data))
    task = kind(resolve(kind.Options, *defaults, flags), bundle)
    train = data.open("train" if "train" in data.splits else next(iter(data.splits)))
    task.criterion = task.fitting_criteria(train)[0]
    fit_to_data(task, data, train)
    examples = task.examples(data.open(options.split or next(iter(data.splits))))
    order = order_of(examples.sizes, options.seed, 1)
    for index in order[: options.examples].tolist():
        report.heading(f"{name}, example {index:,} of {len(examples):,}")
        show_example(report, examples.example(options.seed, 1, index), bundle)


def _bundle_for(options: ExampleOptions, task: str | None, data: DataFolder) -> Draft:
    if options.model and options.arch:
        raise LmkitError("give --arch or --model, not both")
    if options.model:
        bundle = load_bundle(options.model, data)
        data.require_tokenizer(bundle.tokenizer, options.model)
        return Draft.of(bundle)
    if not task or tasks[task].compares == "text" or getattr(tasks[task], "needs_decoder", False):
        usual = "bart-base"
    else:
        usual = "gpt1" if getattr(tasks[task], "continues", False) else "bert-base"
    config = architectures[options.arch or usual].config
    # Examples do not depend on the weights, so the smallest ones will do.
    return Draft.new(resized(config, layers=1, width=2), data.tokenizer)
