"""Run as a module, it writes docs/options.md and cli/flags.json from the declared options."""

import dataclasses
import json

import typer
from lmkit_cli.flags import STORED_FLAGS, declared_flags
from lmkit_cli.main import build_app
from lmkit_cli.subcommands import SUBCOMMANDS

from tests.support import ROOT

REFERENCE = ROOT / "docs/options.md"


def command_of(name):
    return typer.main.get_command(build_app(name)).commands[name]


def reference():
    lines = [
        "# Options",
        "",
        "Generated from the source; `lmkit SUBCOMMAND --help` says the same. In Python an option",
        "is a keyword argument with underscores. One that does not apply to a run is refused.",
    ]
    homes = {}
    for name, subcommand in SUBCOMMANDS.items():
        lines += ["", f"## {name}", "", subcommand.summary]
        command = command_of(name)
        for title, records in command.sections(typer.Context(command)).items():
            home = homes.setdefault(tuple(records), name)
            if home != name:
                lines += ["", f"**{title}**: as in [{home}](#{home})."]
                continue
            lines += ["", f"| {title} | |", "|---|---|"]
            lines += [f"| `{flag}` | {escaped(text)} |" for flag, text in records]
    return "\n".join(lines) + "\n"


def flags_as_json():
    rows = {name: [dataclasses.astuple(x) for x in declared_flags(name)] for name in SUBCOMMANDS}
    text = json.dumps(rows, ensure_ascii=False, default=lambda kind: kind.__name__)
    return text.replace("]], [", "]],\n[") + "\n"


def escaped(text):
    return text.replace("<", r"\<").replace("|", r"\|")


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
    STORED_FLAGS.write_text(flags_as_json(), "utf-8")
