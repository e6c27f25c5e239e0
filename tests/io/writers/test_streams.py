"""Outputs come a window at a time, and an interrupted `generate` goes on where it stopped."""

import json
import sys
from pathlib import Path

import pytest

from lmkit.io.readers.windows import in_windows
from lmkit.kernels.cpu.packed_linear import has_int8
from lmkit.pipeline.loaded_model import LoadedModel
from tests.support import sentences, write_lines


@pytest.fixture
def interrupted(cli, pretrained, monkeypatch):
    write_lines("in", sentences(7))
    command = [
        "generate --input in --buffer-size 2 --sampling --max-len 8 --model",
        pretrained("gpt"),
    ]
    whole, work = cli(*command).out, LoadedModel.generation

    def stop_at_4(*given):
        if given[3] == 4:
            raise KeyboardInterrupt
        return work(*given)

    with monkeypatch.context() as patch:
        patch.setattr(LoadedModel, "generation", stop_at_4)
        assert cli.run(*command, "--output out").code == 130
    assert Path("out").read_text().splitlines() == whole.splitlines()[:4]
    return [*command, "--output out"], whole


def test_the_same_command_continues(interrupted, cli):
    command, whole = interrupted
    with Path("out").open("a") as file:
        file.write("half a li")
    assert "after 4 inputs" in cli(*command).err
    assert Path("out").read_text() == whole
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out"]
    assert "already exists" in cli.fails(*command)


def test_another_command_does_not(interrupted, cli, pretrained):
    command, _ = interrupted
    begun = Path("out").read_text()
    assert "other options" in cli.fails(*command, "--seed 2")
    assert "another model" in cli.fails(command[0], pretrained("bart"), "--output out")
    write_lines("in", sentences(7, seed=1))
    assert "other input" in cli.fails(*command)
    assert Path("out").read_text() == begun
    cli(*command, "--overwrite")
    assert Path("out").read_text() == cli(*command[:-1]).out


def test_windows_end_at_a_count_or_a_size_without_reading_ahead():
    items = iter(["a", "b", "c", "dddd", "e", "f"])
    windows = in_windows(items, len, 3, 4)
    assert [next(windows), next(windows), next(items)] == [["a", "b", "c"], ["dddd"], "e"]
    assert list(in_windows("AbcDeF", len, 2, 99, str.isupper)) == [[*"Abc"], [*"De"], ["F"]]


@pytest.mark.skipif(not has_int8(), reason="this torch has no int8 kernel")
def test_int8_changes_the_loss_a_little(cli, pretrained):
    write_lines("in", sentences(7))
    command = ["score --json --input in --model", pretrained("gpt"), "--precision"]
    exact, rough = (json.loads(cli(*command, each).out)["nll_loss"] for each in ("fp32", "int8"))
    assert 0 < abs(exact - rough) < 0.01


@pytest.mark.parametrize("other", ["My own notes.\n" * 99, "x\n", ""])
def test_another_file_is_never_continued(other, interrupted, cli):
    Path("out").write_text(other)
    assert "is not the file that was begun" in cli.fails(*interrupted[0])
    assert Path("out").read_text() == other


def test_a_damaged_bookmark(interrupted, cli):
    Path(".out.progress").write_text('{"format_version": 1}')
    assert "damaged .out.progress" in cli.fails(*interrupted[0])


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_text_stays_text_at_a_terminal(form, cli, classifier, monkeypatch):
    write_lines("in.txt", ["The \x1b[2J cat \x9b31m."])
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    shown = cli(
        "predict --input in.txt --keep-column text --format", form, "--model", classifier
    ).out
    assert "[2J cat" in shown
    assert not {"\x1b", "\x9b"} & set(shown)
