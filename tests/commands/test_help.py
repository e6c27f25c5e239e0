"""Help and shell completion, which answer without torch."""

import os
import re
import shlex
import subprocess
import sys
from enum import Enum
from pathlib import Path
from typing import get_args

import pytest
from lmkit_cli.flags import STORED_FLAGS, Flag
from lmkit_cli.parameters import for_flag
from lmkit_cli.subcommands import SUBCOMMANDS

from tests.reference import REFERENCE, command_of, reference
from tests.support import ROOT

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from lmkit_cli.main import main; main()"


@pytest.fixture
def bash():
    """Runs a script in which `lmkit` fails if it imports torch."""
    command = shlex.join([sys.executable, "-c", WITHOUT_TORCH])
    Path("lmkit").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    Path("lmkit").chmod(0o755)
    variables = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "COLUMNS": "80"}
    return lambda script: subprocess.check_output(["bash", "-ec", script], text=True, env=variables)


def flags_in(text):
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M)


def test_the_stored_flags_are_current():
    """In a process of its own, which has none of the names that other tests register."""
    code = "from tests.reference import flags_as_json; print(flags_as_json(), end='')"
    declared = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT)
    assert STORED_FLAGS.read_text("utf-8") == declared, "run `python -m tests.reference`"


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_help_has_an_example_and_the_main_options_first(name, bash):
    brief, whole = bash(f"lmkit {name} -h; echo ===; lmkit {name} --help").split("===")
    spelled = {
        each.name: each.opts[0] for each in command_of(name).params if each.opts[0][0] == "-"
    }
    main = [spelled[option] for option in SUBCOMMANDS[name].main_options]
    assert flags_in(brief) == flags_in(whole)[: len(main)] == main
    assert sorted(flags_in(whole)) == sorted([*spelled.values(), "--help"])
    assert f"Examples:\n    lmkit {name}" in brief
    assert len(brief.splitlines()) <= 40
    assert max(map(len, whole.splitlines())) <= 80


def test_the_first_help_lists_the_subcommands(bash):
    assert re.findall(r"^  (\w+)  ", bash("lmkit --help"), re.M) == list(SUBCOMMANDS)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pre", "preprocess pretrain predict"),
        ("generate --model m --min", "--min-len"),
        ("generate --stop-when h", "hopeless"),
        ("pretrain --arch bart-b", "bart-base"),
        ("pretrain --task m", "masked-lm masked-seq2seq multitask-masked-lm"),
        ("finetune --task m", "multi-label multiple-choice"),
        ("score --metric ro", "rouge"),
        # With no offer, the shell lists files.
        ("predict --input ne", ""),
    ],
)
def test_bash_completes(typed, offered, bash):
    script = f"""
        eval "$(bash -c 'lmkit --show-completion; true')"
        COMP_WORDS=(lmkit {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p lmkit | grep -o '_lmkit[a-z_]*') lmkit
        echo "${{COMPREPLY[@]}}"
    """
    assert bash(script).split() == offered.split()


def test_a_plugins_option_may_have_a_type_that_lmkits_own_lack():
    kind = Enum("Side", ["left", "right"])
    flag = Flag("side", ["--side"], kind, False, "Which side.", "Other", [])
    assert get_args(for_flag(flag).annotation)[0] == kind | None


def test_the_option_reference_is_current():
    assert REFERENCE.read_text("utf-8") == reference(), "run `python -m tests.reference`"
