"""The subcommands together, as a user types them."""

import gc
import gzip
import io
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.data.store import DataFolder
from tests.peers import random_peer
from tests.support import LMKIT, ROOT, SMALL, corpus_text, logged, sentences, snapshot, write_lines


def feed(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize("arch", ["bart-tiny", "gpt-tiny", "transformer-base"])
def test_default_folders_from_text_to_text(arch, cli, monkeypatch):
    Path("corpus.txt").write_text(corpus_text(20))
    report = cli("preprocess --train corpus.txt --valid corpus.txt").err
    assert "train: 20 documents" in report
    assert "too small for a vocabulary of 32000" in report
    cli("pretrain --arch", arch, SMALL, "--positions 32 --max-update 3")
    assert logged("checkpoints", "valid")[0].keys() >= {
        "update",
        "loss",
        "nll_loss",
        "tokens",
        "seconds",
    }
    feed(monkeypatch, "The cat\n\n" + "The dog sees the owl. " * 20 + "\n")
    result = cli("generate --beam 5 --no-repeat-ngram 3")
    assert len(result.lines) == 3
    # A source is read whole, but a prompt loses its start.
    assert ("too long" in result.err) == (arch == "gpt-tiny")


def test_generate_from_a_data_folder_equals_generate_from_its_text(cli, pretrained):
    model = pretrained("bart")
    for side in ("de", "en"):
        Path(f"test.{side}.gz").write_bytes(gzip.compress(b"The cat.\n\nA dog sees.\n"))
    cli("preprocess --testpref test -s de -t en --tokenizer", model)
    options = ("--max-len 6 --beam 3 --nbest 2 --format jsonl --model", model)
    stored = cli("generate data-bin", *options).lines
    assert stored == cli("generate --input test.de.gz", *options).lines
    first, empty, _ = map(json.loads, stored)
    assert first["nbest"][0] == {"text": first["text"], "score": first["score"]}
    assert first["score"] >= first["nbest"][1]["score"]
    assert empty["text"] == ""


def test_a_generated_line_break_is_a_space_in_text_format(cli, pretrained, monkeypatch):
    monkeypatch.setattr(
        "lmkit.tasks.pretraining.causal_lm.CausalLm.text_of", lambda *_: "a\r\nb\u2028c"
    )
    options = (
        "generate --max-len 1 --input",
        write_lines(Path("in"), ["x"]),
        "--model",
        pretrained("gpt"),
    )
    assert cli(*options).out == "a b c\n"
    assert json.loads(cli(*options, "--format jsonl").out)["text"] == "a\r\nb\u2028c"


def test_a_file_of_paragraphs_can_be_one_input(cli, pretrained):
    Path("in").mkdir()
    first, second, third = sentences(3)
    write_lines("in/a.txt", [first, "", second])
    write_lines("in/b.txt", [third])
    write_lines("joined", [f"{first} {second}", third])
    command = ("generate --format jsonl --max-len 5 --model", pretrained("bart"), "--input")
    assert cli(*command, "in/a.txt --whole-files").lines == cli(*command, "joined").lines[:1]
    assert cli(*command, "in --whole-files").out == cli(*command, "in").out
    assert "--whole-files" in cli(*command, "in/a.txt").err


@pytest.mark.parametrize(
    ("output", "reference", "score"),
    [
        ({"label": "a", "scores": {}}, {"text": "x", "label": "a"}, "accuracy"),
        ({"words": ["x"], "tags": ["B-A"]}, {"words": ["x"], "tags": ["B-A"]}, "recall"),
        (
            {"id": "1", "answer": "x"},
            {"id": "1", "question": "", "context": "x", "answer": "x"},
            "f1",
        ),
    ],
)
def test_predictions_get_a_metric_that_suits_them(output, reference, score, cli, monkeypatch):
    write_lines("out", [json.dumps(output)])
    write_lines("gold.jsonl", [json.dumps(reference)])
    with Path("out").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        for source in ("", "--sys out"):
            assert json.loads(cli("score --json --ref gold.jsonl", source).out)[score] == 100


def test_worker_count_does_not_change_the_data():
    Path("corpus.txt").write_text(corpus_text(50))
    command = [*LMKIT, "preprocess", "--train", "corpus.txt", "--workers"]
    for workers in "13":
        subprocess.run([*command, workers, "--destdir", workers], check=True, capture_output=True)
    one, three = ({path.name: content for path, content in snapshot(name).items()} for name in "13")
    assert one == three


def test_pairs_with_an_empty_side_are_dropped_whole_and_counted(cli):
    write_lines("t.a", ["one", " ", "three", "four"])
    write_lines("t.b", ["eins", "zwei", "", "vier"])
    assert "2 pairs, 2 dropped for an empty side" in cli("preprocess --trainpref t -s a -t b").err
    assert DataFolder(Path("data-bin")).open("train")["reference"].texts() == ["eins", "vier"]


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_perplexity_is_that_of_transformers(kind, cli, tmp_path):
    peer = random_peer(kind, tmp_path / "model")
    write_lines("in", ["w5 w6 w7", "w8"])
    write_lines("ref", ["w9", "w10 w11"])
    if kind == "gpt2":
        rows = [torch.tensor([ids]) for ids in ([2, 5, 6, 7, 2], [2, 8, 2])]
        losses = [(peer(ids, labels=ids).loss.item(), ids.size(1) - 1) for ids in rows]
    else:
        rows = [([0, 5, 6, 7, 2], [0, 9, 2]), ([0, 8, 2], [0, 10, 11, 2])]
        losses = []
        for source, target in (map(torch.tensor, row) for row in rows):
            # The opening <s> is forced, and so does not count.
            logits = peer(source[None], labels=target[None]).logits[0, 1:]
            losses.append(
                (torch.nn.functional.cross_entropy(logits, target[1:]).item(), len(logits))
            )
    found = json.loads(
        cli(
            "score --metric perplexity --model model --input in --json",
            "--ref ref" * (kind == "bart"),
        ).out
    )
    count = sum(size for _, size in losses)
    assert found["tokens"] == count
    assert found["perplexity"] == pytest.approx(
        math.exp(sum(a * b for a, b in losses) / count), rel=1e-4
    )


MISTAKES = [
    ("preprocess --train absent.txt --destdir new", "absent.txt does not exist"),
    ("preprocess --train a.txt --destdir data", "data already exists"),
    ("preprocess --trainpref pair -s de -t en --destdir new", "pair.de has 3 and pair.en has 2"),
    ("preprocess --train a.txt --task summarise --destdir new", "unknown task 'summarise'"),
    ("preprocess --train a.txt --tokenizer-type sp --destdir new", "unknown --tokenizer-type"),
    (
        "preprocess --train a.txt --tokenizer bart --vocab-size 99 --destdir new",
        "--vocab-size does not apply",
    ),
    ("preprocess --train empty.txt --destdir new", "no text"),
    ("pretrain --arch bart-tiny", "data-bin does not exist"),
    ("pretrain data", "give either --arch"),
    ("pretrain data --arch bert-lrage", "Did you mean 'bert-large'"),
    ("pretrain data --model bart", "different tokenizers"),
    ("pretrain data --model ./nowhere", "./nowhere does not exist"),
    ("pretrain data --model bart --save-dir bart", "holds the --model"),
    ("pretrain data --arch gpt-tiny --save-dir bart", "holds a different run"),
    ("pretrain data --arch gpt-tiny --task denoising", "needs an encoder and a decoder"),
    ("pretrain data --arch gpt-tiny --criterion masked-lm", "--criterion masked-lm does not fit"),
    ("pretrain data --arch gpt-tiny --noise mask", "--noise does not apply"),
    ("pretrain data --arch gpt-tiny --tokens-per-sample 513", "512 positions"),
    ("pretrain data --arch gpt-tiny --heads 3", "multiple of --heads 3"),
    ("pretrain data --arch gpt-tiny --lr -1", "--lr must be at least 0"),
    ("pretrain data --arch gpt-tiny --adam-betas 0.9", "--adam-betas takes two numbers"),
    ("pretrain data --arch gpt-tiny --patience 2", "data without --valid"),
    ("pretrain data --arch gpt-tiny --device cuda", "--device cuda is not present"),
    ("pretrain data --arch gpt-tiny --max-updates 2", "--max-update"),
    ("finetune data --arch bart-tiny", "holds a corpus"),
    ("finetune --model bart --train a.txt", "say with --task"),
    ("finetune --model bart --trainpref pair -s de -t en", "pair.de has 3 and pair.en has 2"),
    ("generate --input a.txt", "checkpoints does not exist"),
    ("generate --model bert --input a.txt", "lmkit predict"),
    ("generate --model bart --input a.txt --output pair.de", "pair.de already exists"),
    ("generate --model bart --input a.txt --output a.txt --overwrite", "also the input"),
    ("generate --model bart --input absent --output pair.de --overwrite", "absent does not exist"),
    ("generate --model bart --input a.txt --nbest 2", "--nbest needs --format jsonl"),
    ("generate --model bart --input a.txt --top-k 2", "without --sampling"),
    ("generate --model bart --input a.txt --min-len 5 --max-len 4", "--min-len 5 is above"),
    ("generate --model bart --input a.txt --beam 100000", "--beam must be at most"),
    ("generate --model bart a.txt", "pass --input a.txt"),
    ("score --model bert --input a.txt", "lmkit predict"),
    ("predict --model bart --input a.txt", "lmkit generate"),
    ("score --metric blue --sys a.txt --ref a.txt", "Did you mean 'bleu'"),
    ("score --metric bleu --sys pair.de --ref pair.en", "pair.de has 3 and pair.en has 2"),
    ("convert bart data", "data already exists"),
]


@pytest.fixture(scope="module")
def workplace(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workplace")
    write_lines(folder / "a.txt", sentences(9))
    write_lines(folder / "pair.de", sentences(3))
    write_lines(folder / "pair.en", sentences(2))
    (folder / "empty.txt").touch()
    lmkit.preprocess(train=folder / "a.txt", destdir=folder / "data")
    for family in ("bart", "bert"):
        shutil.copytree(pretrained(family), folder / family)
    return folder


@pytest.mark.parametrize(("command", "message"), MISTAKES)
def test_a_mistake_gets_one_message_and_changes_nothing(
    command, message, workplace, cli, monkeypatch
):
    monkeypatch.chdir(workplace)
    before = snapshot("."), sorted(Path().iterdir())
    assert message in cli.fails(command)
    assert (snapshot("."), sorted(Path().iterdir())) == before


@pytest.mark.install
def test_a_wheel_holds_the_whole_program_and_needs_no_compiler(tmp_path):
    source = tmp_path / "source"
    for name in ("lmkit", "cli"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [*pip, "--target", "site", source],
        check=True,
        env=os.environ | dict.fromkeys(("CC", "CXX"), "absent"),
    )
    modules = [path.relative_to(source) for path in (source / "lmkit").rglob("*.py")]
    assert [path for path in modules if not Path("site", path).exists()] == []
    code = "import lmkit_cli.main as m; print(m.__file__); m.main(['inspect'])"
    environment = os.environ | {"PYTHONPATH": "site"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    output = done.stdout
    assert done.stderr.count("without a C++ compiler") == 1
    assert str(Path("site", "lmkit_cli")) in output
    assert "335,141,888 parameters" in output
    assert "built without a compiler" in output


def test_preprocess_gives_the_caller_its_garbage_collector_back():
    before = gc.get_threshold()
    with pytest.raises(lmkit.LmkitError, match="no text"):
        lmkit.preprocess(train=write_lines("empty.txt", [" "]))
    assert gc.get_threshold() == before
