"""lmkit replaces only what it wrote, and never one of its own inputs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from lmkit.training.validation import Validation
from tests.support import LMKIT, SMALL, sentences, snapshot, weights_of, write_lines

ROWS = ["text,label", *(f"{text},{n % 2}" for n, text in enumerate(sentences(8)))]


@pytest.fixture
def tuning(pretrained):
    write_lines("train.csv", ROWS)
    return "finetune --task classification --train train.csv --model", pretrained("bert")


@pytest.fixture
def searching(pretrained):
    write_lines("corpus.txt", sentences(5))
    write_lines("queries.txt", sentences(1))
    return "search --input queries.txt --model", pretrained("bert")


def test_an_index_is_made_again_around_the_files_that_lie_in_it(cli, searching):
    cli(*searching, "--index faq --corpus corpus.txt")
    Path("faq/notes").mkdir()
    write_lines("faq/notes/why.txt", ["Mine."])
    write_lines("faq/config.json", ["Mine too."])
    write_lines("faq/corpus.txt", ["The owl feeds the yak."])
    (line,) = cli(*searching, "--index faq --corpus faq/corpus.txt").lines
    assert [hit["text"] for hit in json.loads(line)["hits"]] == ["The owl feeds the yak."]
    kept = [Path("faq", x).read_text() for x in ("notes/why.txt", "config.json", "corpus.txt")]
    assert kept == ["Mine.\n", "Mine too.\n", "The owl feeds the yak.\n"]
    before = snapshot("faq")
    assert "also the input" in cli.fails(*searching, "--index faq --corpus faq/documents.jsonl")
    assert snapshot("faq") == before


def test_an_index_among_its_documents_is_not_one_of_them(cli, searching):
    Path("docs").mkdir()
    shutil.copy("corpus.txt", "docs")
    first, second = (cli(*searching, "--corpus docs --index docs/index") for _ in range(2))
    assert (second.out, "made again" in second.err) == (first.out, False)


def test_the_current_folder_is_not_replaced(cli, searching, monkeypatch):
    cli(*searching, "--index faq --corpus corpus.txt")
    monkeypatch.chdir("faq")
    shutil.copy("../queries.txt", ".")
    assert "current folder" in cli.fails(*searching, "--index . --corpus queries.txt")


@pytest.mark.parametrize("command", ["generate", "predict --task embedding"])
def test_a_file_that_comes_through_standard_input_is_not_the_output(
    command, cli, pretrained, monkeypatch
):
    with Path(write_lines("texts.txt", ["The cat."])).open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        message = cli.fails(command, "--output texts.txt --overwrite --model", pretrained("gpt"))
    assert "also the input" in message
    assert Path("texts.txt").read_text() == "The cat.\n"


def test_standard_output_may_not_lead_back_into_the_input(pretrained):
    command = [*LMKIT, "predict", "--task", "embedding", "--input", "texts.txt"]
    with Path(write_lines("texts.txt", ["The cat."])).open("a") as file:
        done = subprocess.run([*command, "--model", pretrained("gpt")], stdout=file)
    assert (done.returncode, Path("texts.txt").read_text()) == (1, "The cat.\n")


def test_a_pipe_goes_on_reading_the_file_that_is_replaced(cli, pretrained):
    write_lines("new.txt", ["The cat."])
    with Path(write_lines("out.txt", ["Still being read."])).open() as reader:
        cli("generate --input new.txt --output out.txt --overwrite --model", pretrained("gpt"))
        assert reader.read() == "Still being read.\n"


@pytest.mark.parametrize("part", ["checkpoint_best/config.json", "metrics.jsonl"])
def test_no_output_takes_the_place_of_a_part_of_the_model(part, cli, pretrained):
    shutil.copytree(pretrained("gpt"), "run")
    write_lines("texts.txt", ["The cat."])
    before, command = snapshot("run"), "generate --model run --input texts.txt --overwrite --output"
    assert "a part of run" in cli.fails(command, f"run/{part}")
    assert snapshot("run") == before
    for _ in range(2):
        cli(command, "run/outputs.txt")


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json", "lmkit-data/mine.txt", ".lock"])
def test_a_save_folder_with_the_users_own_files_is_refused(name, cli, tuning):
    Path("out", name).parent.mkdir(parents=True)
    write_lines(f"out/{name}", ['{"mine": 1}'])
    before = snapshot("out")
    assert name.split("/")[0] in cli.fails(*tuning, "--save-dir out --max-update 1")
    assert snapshot("out") == before


def test_a_data_folder_that_the_user_made_there_is_refused_too(cli, tuning):
    cli("preprocess --task classification --train train.csv --destdir out/lmkit-data")
    assert "lmkit-data already exists" in cli.fails(*tuning, "--save-dir out --max-update 1")


def test_a_run_that_failed_early_leaves_nothing_in_the_way(cli, tuning):
    cli.fails(*tuning, "--max-update 1 --max-positions 5000")
    write_lines("train.csv", ROWS[:5])
    assert "train: 4 examples" in cli(*tuning, "--max-update 1").err


def test_files_that_were_put_into_a_checkpoint_stay(cli, tuning):
    run = (*tuning, "--keep-checkpoints 1 --save-interval-updates 1 --max-update")
    cli(*run, "1")
    places = [Path("checkpoints", x, "README.md") for x in ("checkpoint_last", "checkpoint_1")]
    for place in places:
        place.write_text("Mine.")
    shutil.copytree("checkpoints/checkpoint_last", "checkpoints/checkpoint_0")
    cli(*run, "3")
    assert [place.read_text() for place in places] == ["Mine."] * 2
    models = sorted(x.parent.name for x in Path("checkpoints").glob("*/model.safetensors"))
    assert models == ["checkpoint_0", "checkpoint_3", "checkpoint_last"]


@pytest.mark.parametrize("stored_by", ["this version", "an earlier release", "no last checkpoint"])
def test_the_best_model_stays_when_a_run_goes_back(stored_by, cli, tuning, monkeypatch):
    scores = iter([50, 90, 60, 70])
    monkeypatch.setattr(Validation, "scores", lambda *_: {"accuracy": next(scores)})
    run = (*tuning, "--valid train.csv --save-interval-updates 1 --max-update 2")
    cli(*run, "--stop-time-hours 0")
    shutil.copytree("checkpoints/checkpoint_last", "older")
    cli(*run)
    best = snapshot("checkpoints/checkpoint_best")
    shutil.rmtree("checkpoints/checkpoint_last")
    if stored_by == "an earlier release":
        Path("checkpoints/checkpoint_best/validation.json").unlink(missing_ok=True)
    if stored_by == "no last checkpoint":
        cli(*run, "--stop-time-hours 0")
    else:
        shutil.move("older", "checkpoints/checkpoint_last")
        cli(*run, "--lr 0.1")
    weights = Path("checkpoints/checkpoint_best/model.safetensors")
    assert weights.read_bytes() == best[weights]


@pytest.mark.parametrize("change", ["--seed 2", "--lr 0.1"])
def test_the_numbered_checkpoints_of_another_run_are_never_mixed_in(change, cli, corpus):
    run = ("pretrain", corpus, SMALL, "--arch gpt-tiny --max-update 3 --keep-checkpoints 5")
    cli(*run, "--save-interval-updates 1")
    for name in ("last", "best"):
        shutil.rmtree(f"checkpoints/checkpoint_{name}")
    assert "a different run" in cli.fails(*run, change)


def test_checkpoints_that_a_run_has_gone_back_on_are_not_averaged(cli, tuning):
    run = (*tuning, "--keep-checkpoints 9 --save-interval-updates 1 --max-update")
    cli(*run, "4 --stop-time-hours 0")
    shutil.copytree("checkpoints/checkpoint_last", "older")
    cli(*run, "4")
    shutil.rmtree("checkpoints/checkpoint_last")
    shutil.move("older", "checkpoints/checkpoint_last")
    cli(*run, "2")
    assert "checkpoint_1, checkpoint_2" in cli("convert checkpoints mean --average 2").err
    assert weights_of("checkpoints", "checkpoint_4")


def test_a_plot_replaces_only_an_earlier_plot(cli, pretrained):
    Path("paper.pdf").write_bytes(b"%PDF-1.4 mine")
    assert "--overwrite" in cli.fails("inspect", pretrained("gpt"), "--plot paper.pdf")
    assert Path("paper.pdf").read_bytes() == b"%PDF-1.4 mine"
    for name in ["loss.png", "loss.svg", "loss.pdf"] * 2:
        cli("inspect", pretrained("gpt"), "--plot", name)


def test_an_index_is_read_while_another_process_holds_its_lock_or_none_can(cli, searching):
    first = cli(*searching, "--index faq --corpus corpus.txt").out
    with filelock.FileLock(".faq.lock"):
        assert cli(*searching, "--index faq").out == first
    Path(".faq.lock").unlink(missing_ok=True)
    Path(".faq.lock").mkdir()  # As on a read-only volume, no lock can be made.
    assert cli(*searching, "--index faq --corpus corpus.txt --query-prompt", [""]).out == first


def test_a_file_where_preprocess_keeps_its_pieces_stays(cli):
    Path(".data-bin.pieces").mkdir()
    Path(".data-bin.pieces/mine.txt").write_text("Mine.")
    cli("preprocess --train", write_lines("in.txt", sentences(20)))
    assert [path.name for path in Path(".data-bin.pieces").iterdir()] == ["mine.txt"]
