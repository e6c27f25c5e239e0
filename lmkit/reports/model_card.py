"""Writes a model card, from what the model has recorded of its training."""

import json
from pathlib import Path
from typing import Any

from lmkit import __version__
from lmkit.checkpoints.hf.exporting import differences
from lmkit.experiments.summary import shown
from lmkit.models.bundle import Bundle
from lmkit.options import flag
from lmkit.reports.report import as_markdown
from lmkit.reports.usage import usage_example

_LIBRARIES = {"lmkit": "lmkit", "hf": "transformers", "peft": "peft", "onnx": "onnx"}
_FORMATS = {
    "lmkit": "lmkit's own format",
    "hf": "the format of transformers",
    "peft": "the form of a LoRA adapter for PEFT",
    "onnx": "the ONNX format",
}
_MOST_LABELS = 50


def write_model_card(bundle: Bundle, folder: Path, name: str, to: str, precision: str) -> None:
    """It names no file: of the data it has only the amount, and a public set's name."""
    metadata, hub_name = bundle.metadata, bundle.origin.partition("@")[0]
    header = {"library_name": _LIBRARIES[to], "tags": ["lmkit", str(metadata.task)]}
    header |= {"base_model": hub_name} if hub_name else {}
    size = sum(weight.numel() for weight in bundle.model.parameters())
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]
    lines += ["", f"# {as_markdown(name)}", ""]
    lines += [
        f"This is a model of the {bundle.config.family} family for {metadata.task}, with {size:,} "
        f"parameters. lmkit {__version__} wrote it in {_FORMATS[to]}, in {precision}. "
        + _start(bundle)
    ]
    if labels := metadata.labels:
        more = f", and {len(labels) - _MOST_LABELS:,} more" * (len(labels) > _MOST_LABELS)
        lines += [
            "",
            f"Its labels are {as_markdown(', '.join(map(repr, labels[:_MOST_LABELS])))}{more}.",
        ]
    lines += ["", "## Usage", "", "Run this in the model's folder:", ""]
    lines += ["```python", usage_example(bundle, to), "```"]
    if notes := [] if to == "lmkit" else list(differences(bundle)):
        lines += ["", "Unlike lmkit, this code will:", "", *(f"- {as_markdown(x)}" for x in notes)]
    for number, step in enumerate(metadata.lineage, 1):
        title = "Training" if len(metadata.lineage) == 1 else f"Training, stage {number}"
        lines += ["", f"## {title}", "", *_training(step, precision)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


def _start(bundle: Bundle) -> str:
    first = next(iter(bundle.metadata.lineage), {})
    if bundle.origin:
        return "Its base model is {}, at commit {}.".format(*bundle.origin.split("@"))
    if first and "model" not in first:
        return f"It started from random weights, as {first['options']['arch']}."
    return (
        f"Its base model is {as_markdown(first['model'])}, which is not on the hub."
        if first
        else ""
    )


def _training(step: dict[str, Any], precision: str) -> list[str]:
    options, records = step["options"], step.get("records", {})
    source = f" of {options['dataset']}" if "dataset" in options else ""
    amount = f"{records['train']:,} records{source}" if records.get("train") else "its data"
    teacher = f", with {as_markdown(step['teacher'])} as its teacher" if "teacher" in step else ""
    lines = [f"`lmkit {step['command']}` trained it for {options['task']} on {amount}{teacher}."]
    if digest := step["digests"].get("train"):
        lines += [f"The data's digest is {digest}."]
    if scores := dict(step.get("validation", {})):
        held_out = (
            f"{records['valid']:,} validation records"
            if records.get("valid")
            else "the validation set"
        )
        rounding = ", before the weights were rounded to int8" * (precision == "int8")
        lines += [
            "",
            f"These scores are from update {scores.pop('update'):,}, on {held_out}{rounding}. "
            "That set may have chosen the checkpoint, so expect a little less on new data.",
        ]
        # A mixture's own losses are named by their folders.
        lines += _table("Score", {x: f"{scores[x]:.4g}" for x in scores if "/" not in x})
    settings = {flag(name): shown(value) for name, value in options.items() if value is not False}
    return lines + _table("Setting", settings)


def _table(title: str, rows: dict[str, str]) -> list[str]:
    cells = (f"| {as_markdown(name)} | {as_markdown(value)} |" for name, value in rows.items())
    return ["", f"| {title} | Value |", "|---|---|", *cells]
