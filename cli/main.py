"""The `lmkit` command."""

import gc
import importlib
import inspect
import io
import json
import os
import signal
import sys
from itertools import pairwise
from typing import Annotated, Any

import typer

import lmkit
from lmkit.errors import Interrupted, LmkitError
from lmkit.interop import fairseq_flags
from lmkit.kernels.allocator import huge_pages, is_out_of_memory, rare_sweeps
from lmkit.plugins import installed_plugins

from . import display
from .flags import GroupedHelp, StoredHelp, parameter, parameters
from .subcommands import SUBCOMMANDS

_BROKEN_PIPE = 141


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lmkit {lmkit.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """GPT-1, BERT and BART: pre-train, fine-tune, generate and score."""


def _discard_output() -> None:
    """Or Python would try again at exit to write what is still buffered."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _command(name: str) -> Any:
    module = importlib.import_module(f"lmkit.commands.{name}")
    declared = parameters(module.option_groups(), SUBCOMMANDS[name].arguments)
    if name == "score":
        as_json = typer.Option("--json", help="Print one JSON object.")
        declared.append(parameter("as_json", bool, as_json))
    plugins = typer.Option("--user-dir", help="Import a plug-in's folder or file.", metavar="PATH")
    declared.append(parameter("user_dir", list[str], plugins))

    def run(as_json: bool | None = None, user_dir: Any = None, **options: Any) -> None:
        if options.get("distributed", False) is None:
            options["distributed"] = True
        try:
            result = getattr(module, name)(
                **{key: value for key, value in options.items() if value != []}
            )
        except Interrupted as stop:
            raise typer.Exit(128 + stop.signal) from None
        except BrokenPipeError:
            # The reader has gone, as `head` does.
            _discard_output()
            raise typer.Exit(_BROKEN_PIPE) from None
        if as_json:
            print(json.dumps(result, ensure_ascii=False, default=str))
        elif name == "score":
            display.show_scores(result)
        elif name == "inspect":
            display.show_report(result.lines)
        sys.stdout.flush()

    run.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in declared}
    return run


def build_app(chosen: str | None) -> typer.Typer:
    """Only the chosen subcommand gets its flags, since finding them imports torch."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, subcommand in SUBCOMMANDS.items():
        examples = "\n".join(f"  lmkit {name} {example}" for example in subcommand.examples)
        text = f"{subcommand.summary}\n\n\b\nExamples:\n{examples}"
        kind = GroupedHelp if name == chosen else StoredHelp
        register = app.command(name, help=text, short_help=subcommand.summary, cls=kind)
        register(_command(name) if name == chosen else lambda: None)
    return app


def _load_plugins(arguments: list[str]) -> None:
    """Before parsing, since a plug-in adds flags."""
    for word, following in pairwise([*arguments, ""]):
        name, equals, value = word.partition("=")
        if name == "--user-dir" and (folder := value if equals else following):
            lmkit.load_plugins(folder)


def _in_own_spelling(arguments: list[str], command: Any) -> list[str]:
    chosen, *rest = arguments or [""]
    if chosen in fairseq_flags.COMMANDS:
        raise LmkitError(f"for fairseq-{chosen}, use {fairseq_flags.COMMANDS[chosen]}")
    if chosen not in SUBCOMMANDS:
        return arguments
    declared = command.commands[chosen].params
    own = {flag for each in declared for flag in (*each.opts, *each.secondary_opts)}
    return [chosen, *fairseq_flags.translate(rest, own)]


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    display.install()
    try:
        _load_plugins(arguments)
        chosen = arguments[0] if arguments else ""
        if arguments[1:] in (["-h"], ["--help"]) and not installed_plugins():
            chosen = ""
        command = typer.main.get_command(build_app(chosen))
        command(_in_own_spelling(arguments, command), prog_name="lmkit")
    except LmkitError as error:
        display.say(str(error), "error", "bold red")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "try a smaller model, --batch-size, --max-tokens or --beam"
        display.say(f"out of memory; {advice}", "error", "bold red")
        sys.exit(1)
    except OSError as error:
        where = error.filename or "the output"
        display.say(f"cannot use {where}: {error.strerror or error}", "error", "bold red")
        sys.exit(1)
    except KeyboardInterrupt as stop:
        sys.exit(128 + getattr(stop, "signal", signal.SIGINT))


def _interrupt(number: int, frame: object) -> None:
    raise Interrupted(number)


def start() -> None:
    """As a process. Sweeping torch's objects, on import and again at exit, would take a second."""
    # Like Ctrl-C, these let unfinished files be cleared away. `nohup` has the second ignored.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)
    try:
        with huge_pages(), rare_sweeps():
            main()
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        gc.freeze()
