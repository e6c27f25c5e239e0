"""`--valid-fraction` takes its share, and leaves no text on both sides."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from lmkit.data.store import DataFolder
from tests.support import SMALL, corpus_text, write_lines


def divided(cli, task, rows, fraction=0.2):
    write_lines("in.jsonl", map(json.dumps, rows))
    cli(f"preprocess --task {task} --train in.jsonl --valid-fraction {fraction}")
    data = DataFolder(Path("data-bin"))
    return [data.open(split) for split in ("train", "valid")]


def texts(columns, name):
    return [columns[name][row].tobytes() for row in range(len(columns[name]))]


def test_a_corpus_gives_whole_documents(cli):
    documents = corpus_text(45).strip().split("\n\n")
    Path("corpus.txt").write_text("\n\n".join(documents + documents[:5]))
    assert "valid: 10 documents" in cli("preprocess --train corpus.txt --valid-fraction 0.2").err
    data, sides = DataFolder(Path("data-bin")), []
    for columns in map(data.open, ("train", "valid")):
        lines = (
            "\0" * bool(opens) + data.tokenizer.decode(columns["text"][n]).strip() + "\n"
            for n, opens in enumerate(columns["opens_document"])
        )
        sides.append({each.strip() for each in "".join(lines).split("\0")[1:]})
    assert (sides[0] | sides[1], sides[0] & sides[1]) == (set(documents), set())
    cli("pretrain --arch bert-tiny --max-update 1", SMALL)


def test_a_corpus_of_one_document_is_refused(cli):
    Path("book.txt").write_text(corpus_text(9).replace("\n\n", "\n"))
    assert "(1 in all)" in cli.fails("preprocess --train book.txt --valid-fraction 0.2")


@pytest.mark.parametrize(
    ("task", "column", "row"),
    [
        ("classification", "text", lambda shared, n: {"text": shared, "label": n % 2}),
        ("regression", "second", lambda shared, n: {"text1": f"q{n}", "text2": shared, "score": n}),
        ("embedding", "text", lambda shared, n: {"query": shared, "document": f"d{n}"}),
        ("seq2seq", "source", lambda shared, n: {"source": shared, "target": f"t{n}"}),
        ("tagging", "text", lambda shared, n: {"words": [shared, "x"], "tags": ["B-A", "O"]}),
        (
            "span-qa",
            "context",
            lambda shared, n: {"question": f"q{n}", "context": shared, "answer": shared},
        ),
        (
            "multiple-choice",
            "context",
            lambda shared, n: {"context": shared, "choices": [f"a{n}", "b"], "label": 0},
        ),
    ],
)
def test_rows_that_share_a_text_stay_together(task, column, row, cli):
    rng = random.Random(0)
    rows = [row(f"passage{rng.randrange(70)}", n) for n in range(200)]
    train, valid = (texts(each, column) for each in divided(cli, task, rows))
    assert not set(train) & set(valid)
    assert len(valid) == pytest.approx(40, abs=2)


def test_rare_sets_of_labels_give_their_share_too(cli):
    rng, names = random.Random(0), [f"l{number}" for number in range(40)]
    rows = [
        {"text": f"t{n}", "labels": rng.sample(names, 3) + [f"own{n}"] * (n < 9)}
        for n in range(600)
    ]
    train, valid = (
        list(map(json.loads, x["label"].texts())) for x in divided(cli, "multi-label", rows)
    )
    assert len(valid) == 120
    assert {x for each in valid for x in each} <= {x for each in train for x in each}


def test_each_label_gives_its_share_and_keeps_an_example(cli):
    rows = [{"text": f"t{n}", "label": x} for n, x in enumerate("a" * 50 + "b" * 30 + "ccdddefgh")]
    counts = Counter(divided(cli, "classification", rows)[1]["label"].texts())
    assert (counts["a"], counts["b"]) == (pytest.approx(10, abs=1), pytest.approx(6, abs=1))
    assert not counts.keys() & set("efgh")


def test_queries_that_all_share_their_documents_are_divided_by_query(cli):
    rows = [
        {"text1": f"q{q}", "text2": f"d{d}", "label": (q + d) % 2}
        for q in range(20)
        for d in range(4)
    ]
    train, valid = (texts(each, "text") for each in divided(cli, "classification", rows))
    assert (len(valid), set(train) & set(valid)) == (16, set())


def test_a_taggers_documents_stay_whole(cli):
    blocks = (
        "-DOCSTART- O\n\n" + "".join(f"doc{d} B-A\ns{s} O\n\n" for s in range(4)) for d in range(20)
    )
    Path("in.conll").write_text("".join(blocks))
    cli("preprocess --task tagging --train in.conll --valid-fraction 0.2")
    words = DataFolder(Path("data-bin")).open("valid")["words"].texts()
    assert list(Counter(json.loads(each)[0] for each in words).values()) == [4] * 4


def test_back_translations_are_never_validated_on(cli):
    for name in ("real.s", "real.t", "made.s", "made.t"):
        write_lines(name, [f"{name} {number}" for number in range(20)])
    cli("preprocess --trainpref real --backtranslated made -s s -t t --valid-fraction 0.2")
    assert DataFolder(Path("data-bin")).open("valid")["backtranslated"].tolist() == [False] * 4
