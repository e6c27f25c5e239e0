"""`lmkit.load` answers as the command line does."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest

import lmkit
from tests.support import sentences, write_lines

TEXTS = ["  The cat sees the dog. ", "   ", "", "The owl.\t"]


@pytest.mark.parametrize("family", ["bart", "gpt"])
def test_white_space(family, pretrained, cli):
    command = "generate --max-len 5 --min-len 3 --format jsonl --input", write_lines("in", TEXTS)
    expected = [json.loads(x)["text"] for x in cli(*command, "--model", pretrained(family)).lines]
    model = lmkit.load(pretrained(family))
    assert model.generate(TEXTS, max_len=5, min_len=3) == expected
    for missing in (None, math.nan, pandas.NA):
        assert model.generate([TEXTS[0], missing], max_len=5, min_len=3) == [
            expected[0],
            expected[2],
        ]


def test_what_pandas_gives(classifier, cli):
    write_lines("in.csv", ["id,text", "1,The cat", "2,", "3,12"])
    expected = list(map(json.loads, cli("predict --input in.csv --model", classifier).lines))
    model, frame = lmkit.load(classifier), pandas.read_csv("in.csv")
    for inputs in (
        frame,
        frame["text"],
        frame["text"].astype("string"),
        frame["text"].to_numpy(),
        frame.to_dict("records"),
        iter(["The cat", None, np.int64(12)]),
    ):
        assert model.predict(inputs) == expected
    assert model.predict(None)["label"] == expected[1]["label"]
    assert model.predict([]) == []
    assert model.predict(frame.iloc[0])["label"] == expected[0]["label"]
    assert model.predict(frame.rename(columns={"text": "Satz"}), text_column="Satz") == expected


@pytest.mark.parametrize(
    ("task", "row", "given"),
    [
        (
            "span-qa",
            {"question": "Who?", "context": "The cat", "answer": "cat"},
            ("Who?", "The cat"),
        ),
        (
            "multiple-choice",
            {"context": "The", "choices": ["cat", "dog"], "label": 1},
            ("The", ["cat", "dog"]),
        ),
        ("tagging", {"words": ["The", "cat"], "tags": ["O", "B-X"]}, ("The", "cat")),
    ],
)
def test_tuples(task, row, given, pretrained, cli):
    write_lines("rows.jsonl", [json.dumps(row)])
    cli(f"finetune --task {task} --train rows.jsonl --max-update 1 --model", pretrained("bert"))
    expected = json.loads(cli("predict --input rows.jsonl").out)
    model = lmkit.load("checkpoints")
    assert [model.predict(given)] == model.predict([given]) == [expected]


@pytest.mark.parametrize("second", [{"other": 1}, ("a", "b", "c"), "\ud800", {"text": ["a"]}, {}])
def test_an_error_names_the_input(second, classifier):
    with pytest.raises(lmkit.LmkitError, match=r"^input 2: "):
        lmkit.load(classifier).predict(["The cat", second])


def test_the_process_is_left_as_it_was(classifier, corpus):
    write_lines("text", sentences(3))
    program = f"""
import logging, os
from concurrent.futures import ThreadPoolExecutor
import torch._dynamo
before = dict(os.environ)
import lmkit
model = lmkit.load({str(classifier)!r})
with ThreadPoolExecutor(4) as pool:
    assert len({{str(each) for each in pool.map(model.predict, ["The cat"] * 64)}}) == 1
lmkit.preprocess(train="text", tokenizer={str(corpus)!r}, workers=1)
assert dict(os.environ) == before, os.environ.items() ^ before.items()
assert not any(logging.getLogger(name).level for name in ("lmkit", "lmkit.text"))
"""
    clean = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    subprocess.run([sys.executable, "-c", program], env=clean, check=True)


def test_a_loaded_model_outlasts_a_change_to_its_file(classifier):
    shutil.copytree(classifier / "checkpoint_last", "model")
    model, path = lmkit.load("model"), Path("model/model.safetensors")
    before = model.predict(TEXTS)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert model.predict(TEXTS) == before
