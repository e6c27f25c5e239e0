"""Entities as character offsets, in the forms that labelling tools export."""

import csv
import json
import random
import re
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.tagged import read_tagged
from lmkit.text.words import split_at_marks
from tests.support import weights_of, write_lines

TEXT = "The owl from New York met Dr. Fox."
SPANS = [(13, 21, "PLACE"), (26, 33, "NAME")]
OBJECTS = [{"start": a, "end": b, "label": kind} for a, b, kind in SPANS]
STUDIO = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [kind]} for a, b, kind in SPANS]
FORMS = {
    "doccano": {"id": 1, "text": TEXT, "label": SPANS},
    "doccano-relations": {
        "text": TEXT,
        "entities": [
            {"id": 1, "start_offset": a, "end_offset": b, "label": x} for a, b, x in SPANS
        ],
    },
    "spacy": {"text": TEXT, "ents": OBJECTS},
    "prodigy": {"text": TEXT, "spans": OBJECTS, "answer": "accept"},
    "label-studio-min": {"text": TEXT, "label": STUDIO},
    "label-studio": {
        "data": {"text": TEXT},
        "annotations": [{"result": [{"type": "labels", "value": each} for each in STUDIO]}],
    },
}


@pytest.fixture
def entities(pretrained, cli):
    """Those that a tagger finds in `TEXT`, when it has learned a file by heart, and the log."""

    def learn(path, *options):
        tuning = "finetune --task tagging --max-update 60 --lr 5e-3 --dropout 0 --model"
        log = cli(
            tuning, pretrained("bert"), "--train", path, "--save-dir", f"{path}.run", *options
        ).err
        found = lmkit.load(f"{path}.run").predict(TEXT)["entities"]
        return [(each["start"], each["end"], each["type"]) for each in found], " ".join(log.split())

    return learn


@pytest.mark.parametrize("form", FORMS)
def test_each_tools_export_teaches_the_same_entities(form, entities):
    if form.startswith("label-studio"):
        (path := Path("rows.json")).write_text(json.dumps([FORMS[form]], indent=2))
    else:
        path = write_lines("rows.jsonl", [json.dumps(FORMS[form])])
    assert entities(path)[0] == SPANS


def test_spans_in_a_spreadsheets_cell(entities):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["Text", "Label"], [TEXT, json.dumps(STUDIO)], ["No one.", "[]"]]
        )
    assert entities("rows.csv")[0] == SPANS


def test_overlaps_and_cut_words_follow_the_rule_and_are_counted(entities):
    spans = [(14, 19, "PLACE"), (17, 21, "NAME"), (26, 33, "NAME"), (30, 33, "PLACE")]
    found, log = entities(write_lines("rows.jsonl", [json.dumps({"text": TEXT, "label": spans})]))
    assert found == SPANS
    assert "2 entities dropped for overlapping a longer one" in log
    assert "1 entities widened to whole words" in log


def test_offsets_that_a_browser_counted_are_moved_to_their_text(entities):
    shifted = [each | {"start": each["start"] + 3, "end": each["end"] + 3} for each in STUDIO]
    rows = [{"text": f"🦉 {TEXT}", "label": shifted}, FORMS["doccano"]]
    found, log = entities(write_lines("rows.jsonl", map(json.dumps, rows)))
    assert found == SPANS
    assert "2 entities moved" in log


def test_corrected_predictions_are_training_data(entities, cli, pretrained):
    entities(write_lines("first.jsonl", [json.dumps(FORMS["doccano"])]))
    write_lines("texts.csv", ["text", TEXT])
    cli("predict --model first.jsonl.run --input texts.csv --output out.jsonl")
    assert entities("out.jsonl")[0] == SPANS
    scores = lmkit.score(sys="out.jsonl", ref="first.jsonl", metric="entity-f1")
    assert scores["f1"] == 100

    row = json.loads(Path("out.jsonl").read_text())
    row["entities"][0]["type"] = "CITY"
    path = write_lines("corrected.jsonl", [json.dumps(row)])
    refusal = cli.fails("finetune --task tagging --model", pretrained("bert"), "--train", path)
    assert "--label-column entities" in refusal
    assert entities(path, "--label-column entities")[0] == [(13, 21, "CITY"), SPANS[1]]


def test_a_correction_with_a_new_type_keeps_what_the_tagger_knew(entities, cli):
    entities(write_lines("first.jsonl", [json.dumps(FORMS["doccano"])]))
    row = {"text": TEXT, "entities": [[*SPANS[0]], [*SPANS[1][:2], "DATE"]]}
    write_lines("new.jsonl", [json.dumps(row)])
    cli("finetune --model first.jsonl.run --train new.jsonl --label-column entities --lr 1e-9")
    before, after = (lmkit.load(x).bundle for x in ("first.jsonl.run", "checkpoints"))
    known = before.metadata.labels
    assert after.metadata.labels[: len(known)] == known
    assert {tag[2:] for tag in after.metadata.labels[len(known) :]} == {"DATE"}
    old, new = (
        weights_of(x)["heads.tagger.output.weight"] for x in ("first.jsonl.run", "checkpoints")
    )
    torch.testing.assert_close(new[: len(known)], old, rtol=0, atol=1e-6)


def read(row):
    inputs = Inputs(
        ReadOptions(label_column="entities" * ("words" in row) or None),
        (write_lines("in.jsonl", [json.dumps(row)]),),
    )
    return [each.tags for each in read_tagged(inputs)], inputs.counts


@pytest.mark.parametrize("seed", range(20))
def test_predicted_entities_are_found_again_though_their_text_is_gone(seed):
    rng = random.Random(seed)
    text = " ".join(rng.choice(["(Paris)", "#A-1,", "Paris", "to", "l'an"]) for _ in range(30))
    found = [
        {"text": "Paris", "type": "X", "start": x.start(), "end": x.end()}
        for x in re.finditer("Paris", text)
    ]
    words = split_at_marks(text)
    (tags,), counts = read({"words": words, "entities": found})
    assert [tag != "O" for tag in tags] == [word == "Paris" for word in words]
    assert not counts["entities moved to where their text is"]


def test_a_task_that_nobody_has_annotated_is_not_taught_as_empty():
    write_lines(
        "in.jsonl",
        map(json.dumps, [FORMS["label-studio"], {"data": {"text": TEXT}, "annotations": []}]),
    )
    assert len(list(read_tagged(Inputs(ReadOptions(), ("in.jsonl",))))) == 1


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([30, 99, "NAME"], "outside a text of 34 characters"),
        ([3, 4, "NAME"], "is empty"),
        ({"start": 1, "label": "NAME"}, "needs a start, an end and one label"),
        ({"start": 0, "end": 3, "label": "NAME", "text": "elk"}, "'elk' is not in the text"),
    ],
)
def test_a_bad_span_is_refused_with_its_line(span, message, cli, pretrained):
    write_lines("rows.jsonl", map(json.dumps, [FORMS["doccano"], {"text": TEXT, "label": [span]}]))
    refusal = cli.fails("finetune --task tagging --train rows.jsonl --model", pretrained("bert"))
    assert message in refusal
    assert "line 2" in refusal
