"""Builds a subcommand's flags from the library's option dataclasses."""

import inspect
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lmkit.options import Option, describe


class GroupedHelp(TyperCommand):
    """Plain help under headings. typer's boxes cut long flags short at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                usual = "Arguments" if each.param_type_name == "argument" else "Other"
                sections.setdefault(getattr(each, "rich_help_panel", None) or usual, []).append(
                    record
                )
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


def parameters(
    groups: list[type], arguments: tuple[tuple[str, str], ...]
) -> list[inspect.Parameter]:
    """Every default is None here: the library fills in what the user left out."""
    declared: dict[str, list[Option]] = {}
    panels: dict[str, str] = {}
    for group in groups:
        for option in describe(group):
            declared.setdefault(option.name, []).append(option)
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


def _flag(same: list[Option], panel: str) -> inspect.Parameter:
    """Several tasks may declare one name, each with its own default."""
    option = same[0]
    names = [option.flag, *dict.fromkeys(alias for each in same for alias in each.aliases)]
    if option.type is bool and any(each.default is not False for each in same):
        names[0] += f"/--no-{option.flag[2:]}"
    defaults = list(dict.fromkeys(filter(None, map(_shown_default, same))))
    text = option.help
    if option.choices:
        text = f"{', '.join(option.choices)}. {text}"
    if defaults and "Default" not in text:
        text += f" Default: {' or '.join(defaults)}{', by task' if len(defaults) > 1 else ''}."
    metavar = {int: "N", float: "X", str: "TEXT"}.get(option.type)
    details = typer.Option(
        *names, help=text, show_default=False, rich_help_panel=panel, metavar=metavar
    )
    return parameter(option.name, list[option.type] if option.repeated else option.type, details)  # type: ignore[name-defined]


def _shown_default(option: Option) -> str:
    default = option.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(default)
    return (
        "" if default is None else f"{default:.3g}" if isinstance(default, float) else str(default)
    )
