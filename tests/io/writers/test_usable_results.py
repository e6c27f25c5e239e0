"""Kept columns, CSV, arrays, entities and the places of answers."""

import csv
import io
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import lmkit
from lmkit.text.words import WordSplitter, word_offsets
from tests.release.runs import FOLDER
from tests.support import sentences, write_lines

MODELS = FOLDER / "models"
TEXTS = ["=1+1", "@cmd", " -2+3", 'a "quoted",\ntwo-line\rtext', "Çà et là", "-5"]


@pytest.fixture
def tickets():
    table = pd.DataFrame({"Ticket ID": [f"0{n}" for n in range(6)], "text": TEXTS, "label": "1"})
    table.to_csv("in.csv", index=False)
    table.to_json("in.jsonl", orient="records", lines=True)
    table.to_parquet("in.parquet")
    table.assign(text=sentences(6)).to_excel("in.xlsx", index=False)
    return table


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.parquet", "in.xlsx"])
def test_columns_are_kept_and_never_replace_a_result(cli, classifier, tickets, name):
    command = f"predict --input {name} --buffer-size 4 --model", classifier
    plain = list(map(json.loads, cli(*command).lines))
    result = cli(*command, "--keep-column ticket_id --keep-column label")
    kept = [{"Ticket ID": each, "input_label": "1"} for each in tickets["Ticket ID"]]
    assert list(map(json.loads, result.lines)) == [a | b for a, b in zip(plain, kept, strict=True)]
    assert result.err.count("kept as 'input_label'") == 1
    assert "Did you mean 'text'" in cli.fails(*command, "--keep-column txt")


def test_a_csv_holds_text_as_text(cli, classifier, tickets):
    command = "predict --input in.jsonl --buffer-size 5 --model", classifier
    result = cli(*command, "--keep-column all --format csv --output out.csv")
    found, plain = pd.read_csv("out.csv", dtype=str), list(map(json.loads, cli(*command).lines))
    assert list(found) == ["label", "score", "Ticket ID", "text", "input_label"]
    assert list(found["text"]) == ["'" + text for text in TEXTS[:3]] + TEXTS[3:]
    assert list(map(float, found["score"])) == [max(each["scores"].values()) for each in plain]
    assert "formula" in result.err
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize(
    ("model", "name", "columns"),
    [
        ("choice", "choices.jsonl", ["choice", "score"]),
        ("regression", "scored.tsv", ["value"]),
        ("answers", "questions.jsonl", ["id", "answer", "score", "start", "end", "probability"]),
        ("tagger", "tagged.txt", ["words", "tags", "entities"]),
    ],
)
def test_kept_references_are_not_scored_as_predictions(cli, model, name, columns):
    command, score = ("predict --model", MODELS / model, "--input", FOLDER / name), "score --sys"
    cli(*command, "--output plain.jsonl")
    cli(*command, "--output kept.jsonl --keep-column all")
    assert (
        cli(score, "kept.jsonl --ref", FOLDER / name).out
        == cli(score, "plain.jsonl --ref", FOLDER / name).out
    )
    assert next(csv.reader(io.StringIO(cli(*command, "--format csv").out))) == columns


def test_generate_keeps_columns_and_names_whole_files(cli, pretrained):
    write_lines("in.csv", ["id,article,summary", "7,The cat.,A cat.", "8,The dog.,A dog."])
    command = "generate --max-len 3 --format jsonl --input in.csv --model", pretrained("bart")
    cli(*command, "--keep-column all --output out.jsonl")
    assert [json.loads(x)["id"] for x in Path("out.jsonl").read_text().splitlines()] == ["7", "8"]
    assert lmkit.score(metric="rouge", sys="out.jsonl", ref="in.csv")["rouge2"] == 0
    assert json.loads(cli(*command, "--whole-files --keep-column file").out)["file"] == "in.csv"
    assert "--format jsonl" in cli.fails("generate --keep-column id")


def test_top_k_keeps_the_best_labels(classifier):
    model = lmkit.load(classifier)
    whole, best = model.predict("A cat."), model.predict("A cat.", top_k=1)
    assert best == {
        "label": whole["label"],
        "scores": {whole["label"]: max(whole["scores"].values())},
    }


@pytest.mark.parametrize("count", [0, 1, 120])
def test_embeddings_as_an_array(cli, classifier, count):
    write_lines("in.txt", texts := sentences(count))
    command = "predict --input in.txt --buffer-size 7 --output out.npy --model", classifier
    assert "--task embedding" in cli.fails(*command)
    cli(*command, "--task embedding")
    vectors = (model := lmkit.load(classifier)).encode(texts)
    assert (vectors.dtype, len(vectors)) == (np.float32, count)
    np.testing.assert_allclose(np.load("out.npy"), vectors, atol=1e-5, strict=True)
    assert model.encode("A cat.").tolist() == model.predict("A cat.", task="embedding")["embedding"]


@pytest.mark.hub
def test_entities_are_those_of_transformers(hub):
    name = hub("dslim/bert-base-NER")
    text = "  Angela Merkel\tflew 😀 from New   York to Zürich, for Siemens."
    theirs = transformers.pipeline("token-classification", name, aggregation_strategy="first")(text)
    ours = lmkit.load(name).predict(text)["entities"]
    assert len(ours) == 4
    assert ours == [
        {
            "text": text[x["start"] : x["end"]],
            "type": x["entity_group"],
            "start": x["start"],
            "end": x["end"],
            "score": pytest.approx(x["score"], abs=1e-4),
        }
        for x in theirs
    ]


@pytest.mark.parametrize(
    "text", ["a\u00a0 b\u0301c\u2003d.", "北京 は 👩‍👩‍👧 x", " isn't \u200b it "]
)
@pytest.mark.parametrize("splitter", [{}, {"by_character": True}, {"words": ["n't"]}])
def test_words_are_found_in_the_raw_text(text, splitter):
    words = WordSplitter(**splitter)(text)
    for raw, whole in ((text, text), (None, " ".join(words))):
        assert [whole[start:end] for start, end in word_offsets(words, raw)] == words


@pytest.mark.hub
def test_answers_have_places_and_probabilities_and_come_from_the_best_passage(hub):
    name = hub("distilbert/distilbert-base-cased-distilled-squad")
    question, passages = (
        "Where do barn owls nest?",
        ["The harbour froze.", "😀 Barn owls nest in  old towers.", ""],
    )
    model, tokenizer = lmkit.load(name), transformers.AutoTokenizer.from_pretrained(name)
    one = model.predict((question, passages[1]), nbest=3)
    assert all(passages[1][x["start"] : x["end"]] == x["answer"] for x in (one, *one["nbest"]))

    encoded = tokenizer(question, passages[1], return_tensors="pt")
    logits = transformers.AutoModelForQuestionAnswering.from_pretrained(name)(**encoded)
    allowed = torch.tensor([n == 0 or side == 1 for n, side in enumerate(encoded.sequence_ids())])
    best = (x[0, allowed].softmax(0).max().item() for x in (logits.start_logits, logits.end_logits))
    assert one["probability"] == pytest.approx(math.prod(best), abs=1e-4)

    many = model.predict({"question": question, "contexts": passages})
    assert (many["answer"], many["context"], many["start"]) == ("old towers", 1, one["start"])
    assert many["probability"] < one["probability"]
