"""No result is lost, mixed with another run's, or left half written."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import LMKIT, one_thread, sentences, write_lines

needs_posix = pytest.mark.skipif(sys.platform != "linux", reason="uses pipes, signals or /dev/full")


@pytest.fixture
def commands(pretrained, classifier, corpus):
    write_lines("in", sentences(5))
    return {
        "generate": f"generate --model {pretrained('gpt')} --max-len 3 --output out --input",
        "predict": f"predict --model {classifier} --output out --input",
        "preprocess": f"preprocess --tokenizer {corpus} --destdir out --train",
    }


@contextmanager
def under_way(command):
    """Its input is a pipe, so it cannot end before that is closed."""
    os.mkfifo("pipe")
    words = [*LMKIT, *command.split(), "pipe", *["--buffer-size", "1"] * ("--output" in command)]
    with subprocess.Popen(words, env=one_thread(), stderr=subprocess.PIPE, text=True) as process:
        with Path("pipe").open("w") as pipe:
            print(*sentences(3), sep="\n", file=pipe, flush=True)
            deadline = time.monotonic() + 60
            while not any(Path(x).exists() for x in (".out.partial", ".out.pieces", "out")):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            yield process
        process.communicate()


@needs_posix
@pytest.mark.parametrize("name", ["generate", "predict", "preprocess"])
def test_a_second_writer_is_refused(name, commands, cli):
    with under_way(commands[name]) as first:
        again = [commands[name], "in", "--overwrite" * (name != "preprocess")]
        assert "another run is writing to out" in cli.fails(*again)
        assert "another run" in cli.fails(commands["predict"].replace("out ", "./out "), "in")
    assert first.returncode == 0
    if name == "preprocess":
        assert "3 sentences" in cli("inspect out --examples 0").out
    else:
        assert len(Path("out").read_text().splitlines()) == 3
    assert not list(Path().glob(".*"))


@needs_posix
@pytest.mark.parametrize("name", ["predict", "preprocess"])
def test_sigterm_leaves_nothing_behind(name, commands):
    with under_way(commands[name]) as process:
        process.terminate()
        process.wait()
    assert process.returncode == 128 + signal.SIGTERM
    assert sorted(map(str, Path().iterdir())) == ["in", "pipe"]


def test_a_failed_predict_leaves_the_earlier_output(commands, cli):
    Path("out").write_text("earlier\n")
    Path("bad").write_bytes(b"The cat.\nThe dog.\n\xff\n")
    assert "line 3" in cli.fails(commands["predict"], "bad --buffer-size 1 --overwrite")
    assert Path("out").read_text() == "earlier\n"
    assert not list(Path().glob(".*"))


def test_the_input_is_not_overwritten_under_another_name(commands, cli):
    before = Path("in").read_text()
    Path("out").symlink_to("in")
    assert "also the input" in cli.fails(commands["generate"], "in --overwrite")
    assert Path("in").read_text() == before


def test_a_link_and_its_files_permissions_survive(commands, cli):
    Path("real").touch(0o600)
    Path("out").symlink_to("real")
    cli(commands["predict"], "in")
    assert Path("out").is_symlink()
    assert (len(Path("real").read_text().splitlines()), Path("real").stat().st_mode & 0o777) == (
        5,
        0o600,
    )


@needs_posix
@pytest.mark.parametrize("name", ["generate", "score", "inspect"])
def test_a_full_disk(name, commands):
    command = {
        "generate": commands["generate"].replace("--output out", "") + " in",
        "score": "score --sys in --ref in",
        "inspect": "inspect",
    }[name]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*LMKIT, *command.split()], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1
    assert re.fullmatch("error: cannot .*: No space left on device", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("empty", ["", ",", " , "])
def test_results_can_be_joined_to_their_rows(empty, classifier, cli):
    write_lines("clean.csv", ["", "id,text", "1,The cat", "2,The dog", "", ""])
    write_lines("gap.csv", ["id,text", "1,The cat", empty, "2,The dog"])
    clean, gap = (
        cli("predict --input", x, "--model", classifier) for x in ("clean.csv", "gap.csv")
    )
    expected = [json.loads(x) | {"line": n} for x, n in zip(clean.lines, (2, 4), strict=True)]
    assert list(map(json.loads, gap.lines)) == expected
    assert "line 3: an empty row is skipped" in gap.err
    assert '"line"' not in clean.out


def test_an_empty_row_under_the_header_counts(classifier, cli):
    write_lines("in.csv", ["id,text", ",", "1,The cat"])
    assert json.loads(cli("predict --input in.csv --model", classifier).out)["line"] == 3


def test_a_long_name(commands, cli):
    cli(commands["predict"], "in --output", "n" * 250)
    assert len(Path("n" * 250).read_text().splitlines()) == 5


def test_a_name_that_promises_another_format(classifier, cli):
    write_lines("in", sentences(2))
    said = cli("predict --input in --output x.csv --format jsonl --model", classifier).err
    assert "x.csv gets --format jsonl" in said


def test_a_name_chooses_the_format_that_it_promises(classifier, pretrained, cli):
    write_lines("in", sentences(2))
    generate = ("generate --input in --max-len 4 --model", pretrained("gpt"))
    for form, command in (("csv", ("predict --input in --model", classifier)), ("jsonl", generate)):
        cli(*command, f"--output X.{form.upper()}")
        assert Path(f"X.{form.upper()}").read_text() == cli(*command, "--format", form).out


def test_a_glue_row_stays_one_row(classifier, cli):
    write_lines("in.csv", ["id,text", '"a\tb\nc",The cat', "d,The dog"])
    result = cli("predict --input in.csv --format glue --model", classifier)
    assert [line.split("\t")[:-1] for line in result.lines] == [["index"], ["a b c"], ["d"]]
    assert "writes a space" in result.err
