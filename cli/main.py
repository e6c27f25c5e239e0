"""The `lmkit` command."""

import gc
import importlib
import inspect
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any

import typer

import lmkit
from lmkit.errors import Interrupted, LmkitError
from lmkit.plugins import installed_plugins
from lmkit.runtime.memory import gc_threshold, huge_pages, is_out_of_memory, making_lasting_objects

from . import display, fairseq_flags
from .flags import Flag, declared_flags, stored_flags
from .help import GroupedHelp
from .parameters import for_argument, for_flag
from .subcommands import SUBCOMMANDS

_BROKEN_PIPE = 141
_WITH_JSON = ("score", "pretrain", "finetune", "inspect")
_JSON = Flag("as_json", ["--json"], bool, False, "Print one JSON object.", "Other", [])
_CONFIG = Flag(
    "config", ["--config"], str, False, "A TOML file of options. Flags overrule it.", "Other", []
)
_USER_DIR = Flag(
    "user_dir", ["--user-dir"], str, True, "Import a plug-in's folder or file.", "Other", []
)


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
    """Train, score and serve GPT, BERT, BART and their successors."""


def _discard_output() -> None:
    """Or Python would try again at exit to write what is still buffered."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _config_file(path: str) -> Any:
    # Imported here, as `lmkit --help` has no need of it.
    from lmkit.io.config_file import ConfigFile

    return ConfigFile(path)


def _command(name: str, flags: list[Flag]) -> Any:
    declared = [for_argument(*argument) for argument in SUBCOMMANDS[name].arguments]
    declared += map(for_flag, [*flags, *[_JSON] * (name in _WITH_JSON), _CONFIG, _USER_DIR])

    def run(as_json: bool | None = None, user_dir: Any = None, **options: Any) -> None:
        file = _config_file(options["config"]) if options["config"] else None

        def setting(key: str, given: Any) -> Any:
            return file.switch(key) if file and given is None else given

        as_json, is_dry = setting("json", as_json), setting("dry_run", options.get("dry_run"))
        if "distributed" in options and setting("distributed", options["distributed"]) is None:
            options["distributed"] = True
        if as_json and name == "inspect":
            as_json, options["format"] = False, "json"
        if as_json and name != "score" and not is_dry:
            raise LmkitError("--json is for a --dry-run, and for `lmkit score` and `inspect`")
        module = importlib.import_module(f"lmkit.commands.{name}")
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
        if is_dry:
            display.show_plan(result, bool(as_json))
        elif as_json:
            print(json.dumps(result, ensure_ascii=False, default=str))
        elif name == "score":
            display.show_scores(result)
        elif name == "inspect":
            display.show_report(result.lines)
        sys.stdout.flush()

    run.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in declared}
    return run


def build_app(*chosen: str, flags_of: Callable[[str], list[Flag]] = declared_flags) -> typer.Typer:
    """Only the chosen subcommands get their flags, as that takes time."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name, subcommand in SUBCOMMANDS.items():
        examples = "\n".join(f"  lmkit {name} {example}" for example in subcommand.examples)
        text = f"{subcommand.summary}\n\n\b\nExamples:\n{examples}"
        register = app.command(name, help=text, short_help=subcommand.summary, cls=GroupedHelp)
        register(_command(name, flags_of(name)) if name in chosen else lambda: None)
    return app


def _app_for(arguments: list[str]) -> typer.Typer:
    if "_LMKIT_COMPLETE" in os.environ:  # A shell asks, and passes its words in variables.
        return build_app(*SUBCOMMANDS, flags_of=stored_flags)
    if arguments[1:] in (["-h"], ["--help"]) and not installed_plugins():
        return build_app(arguments[0], flags_of=stored_flags)
    return build_app(*arguments[:1])


def _load_plugins(arguments: list[str]) -> None:
    """Before parsing, since a plug-in adds flags."""
    for word, following in pairwise([*arguments, ""]):
        name, equals, value = word.partition("=")
        if (path := value if equals else following) and name == "--user-dir":
            lmkit.load_plugins(path)
        elif path and name == "--config":
            _config_file(path).load_plugins()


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
        with making_lasting_objects():
            _load_plugins(arguments)
            command = typer.main.get_command(_app_for(arguments))
        command(_in_own_spelling(arguments, command), prog_name="lmkit", obj=arguments)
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
    """Runs as a process, with little garbage collection, which would take a second with torch."""
    # Like Ctrl-C, these let unfinished files be cleared away. `nohup` has the second ignored.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)
    try:
        with huge_pages(), gc_threshold():
            main()
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        # Triton, which training may import, would list whatever is not collected as a leak.
        if "triton" not in sys.modules:
            gc.freeze()
