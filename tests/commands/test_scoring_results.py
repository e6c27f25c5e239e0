"""`score` reads every form that `generate` and `predict` write."""

import json
from pathlib import Path

import pytest

import lmkit
from tests.peers import random_peer
from tests.release.runs import copy_inputs
from tests.support import sentences, snapshot, write_lines

GENERATE = "generate --min-len 8 --max-len 8 --no-repeat-ngram 1 --model model"
TEXTS = ["w5 w6 w7", "w20", "w30 w31"]


def scores(cli, *options):
    return json.loads(cli("score --json", *options).out)


@pytest.fixture
def documents():
    random_peer("bart", Path("model"))
    for name, text in zip(("a.en.txt", "b.en.txt", "more/c.en.md"), TEXTS, strict=True):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(Path("in", name), [text, "", text])


def test_an_outputs_score_is_no_part_of_its_text(documents, cli):
    generate = (GENERATE, "--input", write_lines("lines", TEXTS))
    cli(*generate, "--output plain.txt")
    cli(*generate, "--format jsonl --output out.jsonl")
    assert scores(cli, "--metric chrf --sys out.jsonl --ref plain.txt")["chrf"] == 100


def test_documents_go_to_a_folder_and_are_scored_by_their_names(documents, cli):
    generate = (GENERATE, "--input in --long-texts sentences")
    cli(*generate, "--output out.jsonl")
    cli(*generate, "--output out/")
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert snapshot("out") == {Path("out", x["id"]): f"{x['text']}\n".encode() for x in rows}
    assert all("\n\n" in row["text"] for row in rows)

    rows = [row | {"text": text} for row, text in zip(rows, sentences(3), strict=True)]
    write_lines("out.jsonl", map(json.dumps, rows[::-1]))
    for row in rows:
        Path("ref", name := row["id"].replace(".en", ".de")).parent.mkdir(exist_ok=True)
        write_lines(Path("ref", name), row["text"].split())
    assert scores(cli, "--sys out.jsonl --ref ref")["bleu"] == pytest.approx(100)
    assert scores(cli, "--sys out --ref out")["bleu"] == pytest.approx(100)
    Path("ref/a.de.txt").rename("ref/z.de.txt")
    assert "has the document a, and ref does not" in cli.fails("score --sys out.jsonl --ref ref")


def test_a_folder_as_the_output_replaces_nothing(documents, cli):
    before = snapshot("in")
    assert "already exists" in cli.fails(GENERATE, "--input in --output in")
    assert snapshot("in") == before
    refusal = cli.fails(GENERATE, "--input in/a.en.txt --output out/")
    assert "must be a file" in refusal


@pytest.mark.parametrize(
    ("model", "file"),
    [("lora", "labelled.tsv"), ("regression", "scored.tsv"), ("tagger", "tagged.txt")],
)
@pytest.mark.parametrize("kept", ["", "--keep-column all"])
def test_predictions_score_alike_as_json_and_as_csv(model, file, kept, cli):
    copy_inputs()
    found = []
    for form in ("jsonl", "csv"):
        predict = f"predict --format {form} --output out.{form}", kept * (model != "tagger")
        cli(*predict, "--model", f"models/{model}", "--input", file)
        found.append(scores(cli, f"--sys out.{form} --ref", file))
    assert found[1] == pytest.approx(found[0])
    assert "bleu" not in found[1]


def test_the_default_model_never_replaces_another_models_index(pretrained, cli):
    lmkit.convert(pretrained("gpt"), "checkpoints")
    search = "search --index index --corpus in --input", write_lines("in", sentences(3))
    cli(*search, "--model", pretrained("bert"))
    before = snapshot("index")
    assert f"pass --model {pretrained('bert')}" in cli.fails(*search)
    assert snapshot("index") == before
