"""Builds a subcommand's flags from the library's option dataclasses."""

import inspect
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lmkit.options import Option, describe
from lmkit.registry import tasks

STORED_HELP = Path(__file__).with_name("help.json")


class GroupedHelp(TyperCommand):
    """Plain help under headings. typer's boxes cut long flags short at 80 columns."""

    def sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = {}
        each: Any
        for each in self.get_params(ctx):
            if each.param_type_name == "argument":
                sections.setdefault("Arguments", []).append((each.name.upper(), each.help))
            elif record := each.get_help_record(ctx):
                title = getattr(each, "rich_help_panel", None) or "Other"
                sections.setdefault(title, []).append(record)
        return sections

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, records in self.sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


class StoredHelp(GroupedHelp):
    """Finding a subcommand's flags imports torch, so its help is kept ready."""

    def sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        stored = json.loads(STORED_HELP.read_text("utf-8"))[self.name]
        return {title: [(flag, text) for flag, text in rows] for title, rows in stored.items()}

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(f"[{name}]" for name, _ in self.sections(ctx).get("Arguments", ()))]


def parameters(
    groups: list[type], arguments: tuple[tuple[str, str], ...]
) -> list[inspect.Parameter]:
    """Every default is None here: the library fills in what the user left out."""
    declared: dict[str, dict[type, Option]] = {}
    panels: dict[str, str] = {}
    for group in groups:
        for option in describe(group):
            declared.setdefault(option.name, {})[group] = option
            panels.setdefault(option.name, (group.__doc__ or "Options").splitlines()[0])
    return [
        *(_argument(name, text) for name, text in arguments),
        *(_flag(same, panels[name]) for name, same in declared.items()),
    ]


def parameter(name: str, kind: Any, details: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, details]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _argument(name: str, text: str) -> inspect.Parameter:
    kind = list[str] if name == "targets" else str
    return parameter(
        name, kind, typer.Argument(help=text, show_default=False, metavar=name.upper())
    )


def _flag(declared: dict[type, Option], panel: str) -> inspect.Parameter:
    """Several tasks may declare one name, each with its own default."""
    option, *_ = same = list(declared.values())
    names = [option.flag, *dict.fromkeys(alias for each in same for alias in each.aliases)]
    if option.type is bool and any(each.default is not False for each in same):
        names[0] += f"/--no-{option.flag[2:]}"
    text = f"[{', '.join(option.choices)}] {option.help}" if option.choices else option.help
    if "Default" not in text and (defaults := _shown_defaults(declared)):
        text += f" Default: {defaults}."
    metavar = {int: "N", float: "X", str: "TEXT"}.get(option.type)
    details = typer.Option(
        *names, help=text, show_default=False, rich_help_panel=panel, metavar=metavar
    )
    return parameter(option.name, list[option.type] if option.repeated else option.type, details)  # type: ignore[name-defined]


def _shown_defaults(declared: dict[type, Option]) -> str:
    shown = {group: _shown(option.default) for group, option in declared.items()}
    if len(distinct := set(shown.values()) - {""}) < 2:
        return "".join(distinct)
    owners = {task.Options: name for name, task in tasks.entries().items()}
    return ", ".join(f"{text} for {owners.get(group, 'others')}" for group, text in shown.items())


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(default)
    if isinstance(default, float):
        return f"{default:.3g}"
    return "" if default is None else str(default)
