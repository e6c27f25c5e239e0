"""Lays out where a run or a model comes from, and what differs between runs."""

from typing import Any

from lmkit.experiments.summary import RunSummary, shown
from lmkit.options import flag
from lmkit.reports.report import Report
from lmkit.training.run_folder import TRAIN_DATA, VALID_DATA

_DIGITS = 16


def origins(run: RunSummary) -> dict[str, Any]:
    """Its software, hardware and inputs. Those of an earlier release's run are partly unknown."""
    facts = {
        name: " and ".join(dict.fromkeys(str(each[name]) for each in run.sessions))
        for name in ("lmkit", "torch", "python", "hardware", "workers")
    }
    facts |= {f"{name} revision": revision for name, revision in run.revisions.items()}
    digests = {name: run.digests[name] for name in ("model", "teacher")}
    facts |= {f"{name} digest": digest[:_DIGITS] for name, digest in digests.items() if digest}
    for name, key in (("train", TRAIN_DATA), ("valid", VALID_DATA)):
        facts[f"{name} digest"] = run.identity.get(key) or ""
    return {name: value for name, value in facts.items() if value}


def show_run(report: Report, run: RunSummary) -> None:
    report.heading(f"How {run.path} was made")
    rows: list[list[str]] = []
    for number, each in enumerate(run.sessions):
        if not number or each["command"] != run.sessions[number - 1]["command"]:
            start = f", from update {each['update']:,}" * bool(each["update"])
            rows += [["command", each["command"]], ["started", each["time"] + start]]
    report.columns(rows + [[name, str(value)] for name, value in origins(run).items()])


def show_lineage(report: Report, lineage: list[dict[str, Any]]) -> None:
    """A line for each run that the model has been through."""
    if not lineage:
        return
    report.heading("Line of descent")
    first = lineage[0]
    report.add(f"  {first.get('model') or 'random weights for ' + first['options']['arch']}")
    for step in lineage:
        options, data = step["options"], ", ".join(step["data"])
        how = [f"{options['max_update']:,} updates planned", f"--lr {options['lr']:.3g}"]
        own = ("seed", "keep_layers", "keep_decoder_layers", "lora_rank")
        how += [f"{flag(name)} {options[name]}" for name in own if name in options]
        how += [f"taught by {step['teacher']}"] if "teacher" in step else []
        start = f" of {step['model']}" if step is not first and "model" in step else ""
        report.add(f"  -> {step['command']}{start}: {options['task']} on {data}")
        report.add(f"     {', '.join(how)}")


def differences(runs: list[RunSummary]) -> dict[str, list[Any]]:
    """Each run's value of the options and origins that are not the same in all."""
    names = dict.fromkeys(name for run in runs for name in (*run.given, *run.options))
    rows = {flag(x): [run.value(x) for run in runs] for x in names if x != "save_dir"}
    facts = list(map(origins, runs))
    rows |= {name: [own.get(name) for own in facts] for each in facts for name in each}
    return {name: row for name, row in rows.items() if len(set(map(shown, row))) > 1}


def show_differences(report: Report, runs: list[RunSummary]) -> None:
    report.heading("What differs")
    if rows := differences(runs):
        header = ["", *(str(run.path) for run in runs)]
        report.columns([header, *([name, *map(shown, row)] for name, row in rows.items())])
    else:
        report.add("  nothing that the runs have recorded")
