"""The examples of today's manual, and of each release's, run as written, with tiny models."""

import json
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

import lmkit
from tests.reference import command_of
from tests.release.pages import MANUALS, PATHS, blocks, commands, examples_to_run
from tests.release.runs import FOLDER
from tests.support import ROOT, SMALL, corpus_text, sentences, write_lines

PAIRS = "preprocess --trainpref train --validpref val -s de -t en"
CLASSIFY = "finetune --task classification --model"
# The pages that are run, and what each takes for granted. Others need fairseq's files or hours.
BEFOREHAND = {
    "README.md": [],
    "data.md": [],
    "pretraining.md": ["preprocess --train corpus.txt --tokenizer roberta-base"],
    "finetuning.md": [],
    "objectives.md": ["preprocess --train corpus.txt"],
    "tasks.md": [],
    "prediction.md": [
        f"{CLASSIFY} gpt2 --train easy.csv --valid easy.csv --lr 0.01 --save-dir clf"
    ],
    "shipping.md": [
        f"{CLASSIFY} bert-base-uncased --train new.csv --save-dir clf",
        f"{CLASSIFY} bert-base-uncased --train new.csv --lora-rank 2 --save-dir adapted",
    ],
    "long-runs.md": ["preprocess --train corpus.txt"],
    "generation.md": [PAIRS, "finetune --arch bart-tiny --max-len 5"],
    "documents.md": [],
    "scoring.md": [],
    "comparing.md": [],
    "search.md": [],
    "training.md": [
        "preprocess --train corpus.txt",
        *(f"pretrain --arch gpt-tiny --save-dir run{n}" for n in (1, 2)),
    ],
}
STAND_INS = {
    "facebook/bart-large-cnn": "bart",
    "facebook/bart-base": "bart",
    "bert-base-uncased": "bert",
    "roberta-base": "bert",
    "facebook/bart-large-mnli": "gpt",
    "gpt2": "gpt",
    "google-t5/t5-small": "bart",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.fixture
def files(pretrained):
    for name, family in STAND_INS.items():
        shutil.copytree(pretrained(family) / "checkpoint_best", name)
    shutil.copytree(FOLDER / "models/regression", "cross-encoder/ms-marco-MiniLM-L6-v2")
    write_lines("qrels.txt", ["0 0 1 1"])
    write_lines("pairs.csv", ["query,document", *(f"{x[4:15]}?,{x}" for x in sentences(20))])
    write_lines("easy.csv", ["text,label", *(f"{x},0" for x in sentences(60)), "Yes.,1"])
    Path("books").mkdir()
    for name in ("corpus.txt", "held.txt", "books/one.txt"):
        Path(name).write_text(corpus_text(3))
    texts = sentences(4)
    for name in ("articles", "prompts", "output", "reference", "highlights", "faq", "queries"):
        write_lines(f"{name}.txt", texts)
    for name in (
        "letter.txt",
        "reviews/good/1.txt",
        "reviews/bad/1.txt",
        "inbox/1.txt",
        "references/1.txt",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(name, texts[:1])
    write_lines("terms.tsv", ["cat\tdog"])
    write_lines("banned.txt", ["owl"])
    write_lines("tokens.txt", ["[E1]"])
    for name in ("train.de", "train.en", "train.ro", "val.de", "val.en"):
        write_lines(name, texts)
    for name in ("train", "dev", "test", "new"):
        write_lines(f"{name}.csv", ["text,label", *(f"{s},{n % 2}" for n, s in enumerate(texts))])
        write_lines(f"{name}.tsv", ["Quality\t#1 String\t#2 String", "1\tA cat.\tA dog."])
    question = {"id": "1", "question": "Who?", "answers": [{"text": "cat", "answer_start": 2}]}
    squad = {"data": [{"paragraphs": [{"context": "A cat.", "qas": [question]}]}]}
    Path("dev-v2.0.json").write_text(json.dumps(squad))
    write_lines("labels.jsonl", ['{"label": "0"}', '{"label": "1"}'] * 2)
    write_lines("answers.jsonl", ['{"id": "1", "answer": "cat"}'])


@pytest.fixture
def run(cli, files, monkeypatch):
    def shrunk(words):
        if words[0] == "preprocess" and "--destdir" not in words:
            shutil.rmtree("data-bin", ignore_errors=True)
        if words[0] == "pretrain" and "--save-dir" not in words:
            shutil.rmtree("checkpoints", ignore_errors=True)
        if words[0] in ("pretrain", "finetune"):
            return [*words, "--max-update", "2", *SMALL * ("--arch" in words)]
        return words

    def run(words):
        *words, sign, file = words if words[-2] in "<>" else [*words, "", ""]
        with Path(file if sign == "<" else "articles.txt").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            result = cli(shrunk(words))
        if sign == ">":
            Path(file).write_text(result.out)
        if words[0] in ("generate", "predict", "search", "score", "inspect"):
            assert result.out or Path(words[words.index("--output") + 1]).stat().st_size

    return run


@pytest.mark.parametrize(("manual", "name"), examples_to_run(BEFOREHAND, commands))
def test_shell_examples(manual, name, run):
    examples = commands(MANUALS[manual][name])
    assert examples
    for words in [*map(str.split, BEFOREHAND[name]), *examples]:
        run(words)
    for example in blocks(MANUALS[manual][name], "python"):
        exec(example, {})


@pytest.mark.parametrize(
    ("manual", "name"), examples_to_run(["api.md"], lambda page: blocks(page, "python"))
)
def test_python_example(manual, name, files, cli, capsys):
    cli("finetune --task classification --model gpt2 --train new.csv --max-epoch 1 --save-dir clf")
    shutil.copy("highlights.txt", "summaries.txt")
    (example,) = blocks(MANUALS[manual][name], "python")
    exec(example.replace("max_update=1000", "max_update=2, positions=32"), {})
    assert capsys.readouterr().out == "100.0\n"
    assert all(f"`{name}" in (ROOT / "docs/api.md").read_text() for name in lmkit.__all__)


@cache
def flags_of(name):
    return {flag for each in command_of(name).params for flag in each.opts + each.secondary_opts}


@pytest.mark.parametrize("manual", MANUALS)
def test_every_flag_that_it_shows_exists(manual):
    for name, *words in (each for page in MANUALS[manual].values() for each in commands(page)):
        assert {word for word in words if word.startswith("--")} - {"--help"} <= flags_of(name)


@pytest.mark.parametrize("page", PATHS, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_exist(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme
    ] == []
