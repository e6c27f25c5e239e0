import re
from pathlib import Path

import pytest

import lmkit
from lmkit.training.data_loader import DataLoader
from tests.support import SMALL, write_lines


def test_examples_are_the_first_ones_of_a_run(corpus, cli, monkeypatch):
    options = "--arch bart-tiny --noise mask,rotate --tokens-per-sample 24 --seed 5"
    shown = [
        line.split()[1:] for line in cli("inspect", corpus, options).lines if "encoder" in line
    ]
    original, batches = DataLoader._built, []
    monkeypatch.setattr(
        DataLoader, "_built", lambda *given: batches.append(original(*given)) or batches[-1]
    )
    cli("pretrain", corpus, options, SMALL, "--batch-size 3 --max-update 1")
    tokenizer = lmkit.data.store.DataFolder(corpus).tokenizer
    assert [piece for line in shown for piece in line] == tokenizer.pieces(
        batches[0].batches[0].source.ids
    )


@pytest.mark.parametrize(
    "task", ["masked-lm", "denoising", "permuted-lm", "multitask-masked-lm", "masked-seq2seq"]
)
def test_noise_is_coloured_on_a_terminal_only(task, corpus, cli, monkeypatch):
    assert "\x1b" not in cli("inspect", corpus, "--task", task).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert re.search(r"\x1b\[1;31m<mask>", cli("inspect", corpus, "--task", task).out)


def test_markup_and_escapes_in_text_stay_text(cli):
    write_lines("text", ["[bold]x[/bold]\x1b[2J"] * 3)
    cli("preprocess --train text")
    shown = cli("inspect data-bin --task causal-lm").out
    assert "\x1b" not in shown
    assert "[/bold]" in shown.replace(" ", "")


def test_curves_of_several_runs(pretrained, cli):
    runs = [pretrained("gpt"), pretrained("bart")]
    shown = cli("inspect", runs, "--plot loss.png").out
    assert all(f"{run} {split}: " in shown for run in runs for split in ("train", "valid"))
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
    assert "unknown --figure 'bleu'" in cli.fails("inspect", runs, "--figure bleu")


def test_a_model_and_the_names(pretrained, cli):
    assert re.search(r"task +masked-lm", cli("inspect", pretrained("bert") / "checkpoint_best").out)
    listed = cli("inspect").out
    assert re.search(r"deberta +encoder +deberta-v2\n", listed)
    assert re.search(r"marian +encoder-decoder +marian\n", listed)
    assert all(
        name in listed
        for name in ("transformer-large", "span-qa", "triplet", "bertscore", "glue/rte")
    )
