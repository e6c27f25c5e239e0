"""Small promises that no other test happens to keep."""

import json
import math
import multiprocessing
import os
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.training.train_step import TrainStep
from tests.peers import random_peer
from tests.support import LMKIT, SMALL, corpus_text, logged, write_lines


def test_own_models_need_no_network(cli, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    Path("text").write_text(corpus_text(9))
    write_lines("held", ["The cat 猫 sees."])
    assert "valid: 1 documents, 1 sentences; " in (
        report := cli("preprocess --train text --valid held --vocab-size 50").err
    )
    assert [line.count(" 0.00% unknown") for line in report.splitlines() if "unknown" in line] == [
        1,
        0,
    ]
    assert "in nats" in cli("pretrain --arch gpt-tiny --max-update 1", SMALL).err
    assert " nats" in cli("score --model checkpoints --input held").out
    assert "rougeLsum" in cli("score --metric rouge --sys text --ref text").out


def test_text_is_utf8_in_any_locale(pretrained):
    write_lines("in", ["Zoë <mask>."])
    command = [
        *LMKIT,
        "predict",
        "--task",
        "fill-mask",
        "--input",
        "in",
        "--model",
        pretrained("bert"),
    ]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Zoë" in subprocess.check_output(command, env=ascii_only).decode()


@pytest.mark.parametrize("arch", ["bert-tiny", "bart-tiny"])
def test_the_loss_is_finite_with_nothing_to_mask(arch, cli):
    write_lines("text", ["A.", "", "B."])
    cli("preprocess --train text")
    cli("pretrain --mask-prob 0 --max-update 2 --arch", arch, SMALL)
    (figures,) = logged("checkpoints", "train")
    assert math.isfinite(figures["loss"] + figures["grad_norm"])


def test_a_stride_that_leaves_gaps_is_refused(cli, tmp_path):
    random_peer("bert", tmp_path / "model", "BertForQuestionAnswering")
    write_lines("in", [json.dumps({"question": "w5", "context": "w6"})])
    assert "would leave gaps" in cli.fails("predict --model model --input in --doc-stride 60")


def test_the_best_metric_is_checked_first_and_has_a_direction(cli, pretrained):
    write_lines("t.csv", ["text,label", "cat,a", "dog,b", "owl,a"])
    tune = [
        "finetune --task classification --train t.csv --valid t.csv --model",
        pretrained("bert"),
    ]
    assert "Did you mean 'matthews'" in cli.fails(*tune, "--best-checkpoint-metric mathews")
    assert not Path("checkpoints/metrics.jsonl").exists()
    for metric, best in (("matthews", max), ("nll_loss", min)):
        cli(
            *tune,
            "--max-update 40 --optimizer muon --lr 1e-2 --dropout 0",
            f"--best-checkpoint-metric {metric} --save-dir {metric}",
        )
        figures = [line[metric] for line in logged(metric, "valid")]
        state = json.loads(Path(metric, "checkpoint_last/training.json").read_text())
        assert state["best"] == best(figures)
        assert min(figures) < max(figures)
    assert len(lmkit.load("matthews").predict(np.array(["cat", "dog"]))) == 2


def test_missing_answers_get_a_notice(cli):
    rows = [{"id": name, "question": "?", "context": "cat", "answer": "cat"} for name in "ab"]
    write_lines("ref.jsonl", map(json.dumps, rows))
    write_lines("sys.json", ['{"a": "cat"}'])
    result = cli("score --metric squad --sys sys.json --ref ref.jsonl --json")
    assert "no answer for 1 of 2" in result.err
    assert json.loads(result.out)["f1"] == 50


@pytest.mark.hub
def test_bart_expands_a_mask_and_refuses_gpt2s_ids_as_text(hub, cli):
    name, text = hub("facebook/bart-base"), "The storm <mask> the coast on Monday."
    filled = lmkit.load(name).generate(text, max_len=30, min_len=14, beam=4)
    assert filled.startswith("The storm ")
    assert len(filled.split()) > len(text.split())
    assert "<mask>" not in filled
    assert "token ids" in cli.fails(
        "preprocess --tokenizer", name, "--train", write_lines("ids", ["15496 995 0"])
    )


def test_a_loaded_model_serves_any_task_in_any_order(pretrained):
    model = lmkit.load(pretrained("gpt"))
    text = model.generate("The cat", max_len=3)
    for layers, width in (("-1", 48), ("0,1", 96)):
        assert (
            model.predict("The cat", task="features", layers=layers)["features"].shape[1] == width
        )
    assert len(model.predict("The cat", task="embedding")["embedding"]) == 48
    assert model.generate("The cat", max_len=3) == text


@pytest.mark.skipif(os.name != "posix", reason="limits open files")
def test_a_loader_passes_on_an_update_of_many_batches(corpus):
    options = "--arch gpt-tiny --tokens-per-sample 8 --batch-size 1 --update-freq 64 --max-update 1"
    command = [*LMKIT, "pretrain", corpus, *options.split(), *SMALL, "--num-workers", "1"]
    subprocess.run(
        ["sh", "-c", 'ulimit -n 128 && exec "$@"', "-", *command], check=True, timeout=200
    )


def test_an_unexpected_error_leaves_no_loader_behind(corpus, monkeypatch):
    monkeypatch.setattr(TrainStep, "update", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept_with_its_frames:
        lmkit.pretrain(corpus, arch="gpt-tiny", max_update=9, num_workers=1)
    assert kept_with_its_frames.traceback
    assert not multiprocessing.active_children()
