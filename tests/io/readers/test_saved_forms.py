"""A file as people really save it reads like the clean one, or is refused with its cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

import lmkit
from lmkit.io.readers.choices import read_choices
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.labelled import as_number, read_labelled
from lmkit.io.readers.lines import MAX_TEXT
from lmkit.io.readers.pairs import read_pairs
from lmkit.io.readers.questions import read_questions
from lmkit.io.readers.tagged import read_tagged
from tests.support import LMKIT, logged, one_thread, read_sentences, write_lines

ROWS = [("Café; très bon, vraiment", "1"), ('He said "no"', "0"), ("plain", "1")]


def delimited(delimiter=",", header=("text", "label"), rows=ROWS, **style):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **style).writerows([header, *rows])
    return text.getvalue()


def inputs(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Inputs(ReadOptions(**options), (name,))


def labelled(*given, **options):
    return [(*each.texts, each.label) for each in read_labelled(inputs(*given, **options))]


CLEAN, OBJECTS = delimited(), [{"text": text, "label": int(label)} for text, label in ROWS]
FORMS = {
    "clean.csv": CLEAN,
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "unicode.txt": delimited("\t").replace("\n", "\r\n").encode("utf-16"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": delimited(";"),
    "noted.csv": "sep=;\n" + delimited(";"),
    "misnamed.tsv": CLEAN,
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "glue.tsv": "".join(f"{a}\t{b}\n" for a, b in [("text", "label"), *ROWS]),
    "title.csv": "Reviews, as of March\n\n" + delimited(";"),
    "padded-title.csv": "Reviews,\n,\n" + CLEAN,
    "title.tsv": "Reviews\n" + delimited("\t"),
    "empty-rows.csv": CLEAN.replace("\n", "\n,\n\n"),
    "trailing.csv": CLEAN.replace("1\n", "1,,\n"),
    "loud.csv": delimited(header=(" TEXT", "Label ")),
    "floats.csv": delimited(rows=[(text, f" {label}.0") for text, label in ROWS]),
    "lines.jsonl": "\n".join(map(json.dumps, OBJECTS)),
    "list.json": json.dumps(OBJECTS, indent=2),
    "list.jsonl": json.dumps(OBJECTS),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "packed.csv.xz": lzma.compress(CLEAN.encode()),
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_one_table(name):
    assert labelled(name, FORMS[name]) == ROWS


def test_one_column_keeps_its_commas_and_semicolons():
    texts = ["a; b", "c, d", "e"]
    for name, gap in (("one.csv", ","), ("one.tsv", "\t")):
        given = inputs(name, delimited(gap, ["text"], [[text] for text in texts]))
        given.answers = "ignored"
        assert [each.texts[0] for each in read_labelled(given)] == texts


@pytest.mark.parametrize("seed", range(40))
def test_any_text_survives_any_table(seed):
    rng = random.Random(seed)
    letters = "ab é中,;|\t\"'\n\\{[\x0c\u2028\x1a\u200b"
    texts = ["".join(rng.choices(letters, k=rng.randint(0, 9))) for _ in range(rng.randint(1, 9))]
    rows = [(f"x{text}y", rng.choice("ab")) for text in texts]
    assert labelled("t.csv", delimited(rng.choice(",;"), rows=rows)) == rows
    lines = (json.dumps({"text": text, "label": label}, ensure_ascii=False) for text, label in rows)
    assert labelled("t.jsonl", "\r\n".join(lines).encode("utf-16")) == rows


def test_numbers():
    assert [as_number(text) for text in ("3,5", "-0,125", "1e2")] == [3.5, -0.125, 100]
    with pytest.raises(lmkit.LmkitError, match="here: '1,234'"):
        as_number("1,234", "here")
    assert labelled("t.jsonl", '{"text": "a", "label": NaN}\n{"text": "b", "label": 1}') == [
        ("b", "1")
    ]


def test_labels_in_another_case_are_one_class(cli, pretrained):
    write_lines("t.csv", ["text,label", "cat,Good", "dog, Good", "owl,GOOD", "fox,bad"])
    write_lines("v.csv", ["text,label", "cat,good", "fox,Bad"])
    tune = "finetune --task classification --train t.csv --valid v.csv --max-update 1 --model"
    assert "'GOOD' as 'Good'" in cli(tune, pretrained("bert")).err
    assert lmkit.load("checkpoints").predict("cat")["scores"].keys() == {"Good", "bad"}
    cli("predict --input v.csv --output out")
    scored = lmkit.score(metric="accuracy", sys="out", ref="v.csv")["accuracy"]
    assert scored == logged("checkpoints", "valid")[0]["accuracy"]


def hub_file(rows, **features):
    table = pyarrow.Table.from_pylist(rows)
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(described), "hub.parquet")
    return "hub.parquet"


def classes(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def test_parquet_labels_become_names_or_the_data_sets_own():
    rows = [{"sentence1": "a", "sentence2": "b", "label": n, "idx": n} for n in (1, 0, -1)]
    name = hub_file(rows, label=classes("not_equivalent", "equivalent"))
    assert [row[2] for row in labelled(name)] == ["equivalent", "not_equivalent"]
    assert [row[2] for row in labelled(name, dataset="mrpc")] == ["1", "0"]
    name = hub_file([{"premise": "a", "hypothesis": "b", "label": n} for n in (0, 1, 2, -1)])
    assert [row[2] for row in labelled(name, dataset="snli")] == [
        "entailment",
        "neutral",
        "contradiction",
    ]


def test_parquet_layouts_of_the_other_tasks(cli):
    tags = {"feature": classes("O", "B-PER"), "_type": "Sequence"}
    name = hub_file([{"tokens": ["Ana", "runs"], "ner_tags": [1, 0]}], ner_tags=tags)
    assert [(each.words, each.tags) for each in read_tagged(inputs(name))] == [
        (("Ana", "runs"), ("B-PER", "O"))
    ]

    answers = {"text": ["b"], "answer_start": [2]}
    hub_file([{"id": "q", "context": "a b", "question": "?", "answers": answers}])
    assert next(read_questions(inputs(name))).answers == (("b", 2),)

    story = {f"input_sentence_{n}": str(n) for n in "1234"}
    endings = {f"ending{n}": str(n) for n in range(4)}
    for row, choices, answer in (
        ({"article": "a", "answer": "B", "question": "?", "options": ["x", "y"]}, ("x", "y"), 1),
        (
            story | {"sentence_quiz1": "x", "sentence_quiz2": "y", "answer_right_ending": 2},
            ("x", "y"),
            1,
        ),
        ({"sent1": "a", "sent2": "He", **endings, "label": 3}, ("He 0", "He 1", "He 2", "He 3"), 3),
    ):
        (found,) = read_choices(inputs(hub_file([row])))
        assert (found.choices, found.answer) == (choices, answer)

    for row, options in (
        ({"article": "a", "highlights": "b", "id": "1"}, {}),
        ({"document": "a", "summary": "b"}, {}),
        ({"title": "a", "selftext": "", "answers": {"text": ["b", "c"]}}, {}),
        ({"translation": {"en": "b", "ro": "a"}}, {"source_column": "ro", "target_column": "en"}),
    ):
        (pair,) = read_pairs(inputs(hub_file([row]), **options))
        assert (pair.source, pair.target) == ("a", "b")
    assert "1 pairs" in cli("preprocess -s ro -t en --train", name).err

    hub_file([{"text": "One. Two."}, {"text": "Three."}])
    assert list(read_sentences(inputs(name))) == [
        ("One.", True),
        (" Two.", False),
        ("Three.", True),
    ]
    Path(name).write_bytes(Path(name).read_bytes()[:-9])
    assert "hub.parquet as Parquet" in cli.fails("preprocess --destdir new --train", name)


def test_a_corpus_with_no_stops_is_kept_whole():
    text = "word " * 50_000 + "x" * 250_000
    sentences = [each for each, _ in read_sentences(inputs("t.txt", text))]
    assert "".join(sentences) == text
    assert max(map(len, sentences)) <= 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory in Linux's way")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("preprocess --train endless.gz", "endless.gz, line 1: longer than"),
        ("preprocess --task classification --train long.tsv", "long.tsv, line 2: a text of"),
        ("preprocess --task classification --train deep.jsonl", "line 1: the JSON is nested"),
        ("pretrain DATA --arch bert-tiny --layers 1000 --width 65536", "do not fit"),
        ("inspect absurd", "calls for"),
    ],
)
def test_limits_refuse_under_a_memory_cap(command, message, corpus, pretrained):
    config = shutil.copytree(pretrained("gpt") / "checkpoint_last", Path("absurd")) / "config.json"
    config.write_text(config.read_text().replace('"width": 48', '"width": 131072'))
    if "endless" in command:
        Path("endless.gz").write_bytes(gzip.compress(b"a" * 2**24) * 1000)
    write_lines("long.tsv", ["text\tlabel", "a" * (MAX_TEXT + 1) + "\t1"])
    write_lines("deep.jsonl", ['{"text": ' + "[" * 10**5 + "]" * 10**5 + "}"])
    done = subprocess.run(
        [*LMKIT, *(str(corpus) if word == "DATA" else word for word in command.split())],
        env=one_thread(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
