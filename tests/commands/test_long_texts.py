"""Sources that are longer than the model, and the log-probabilities of lines."""

import json
import random

import pytest

import lmkit
from lmkit.loading.locate import load_tokenizer
from lmkit.tasks.seq2seq import Seq2seq
from lmkit.tokenization.long_texts import parts_that_fit
from tests.release.runs import FOLDER
from tests.support import sentences, write_lines


def test_parts_fit_lose_nothing_and_end_with_sentences(corpus):
    tokenizer, rng = load_tokenizer(str(corpus)), random.Random(0)
    for seed in range(30):
        text, room = " ".join(sentences(rng.randint(1, 40), seed)), rng.randint(60, 200)
        for whole in (text, text.replace(".", ""), text.replace(" ", "")):
            parts = parts_that_fit(whole, tokenizer, room)
            assert "".join(parts) == whole
            assert max(map(len, tokenizer.encode([part.strip() for part in parts]))) <= room
        assert all(part.endswith(".") for part in parts_that_fit(text, tokenizer, room))


def test_every_part_of_a_long_source_is_read(cli, monkeypatch):
    folder, texts = FOLDER / "models/transformer", [" ".join(sentences(5)), "The cat.", ""]
    # The model's output gives way to its source, which shows what it has read.
    monkeypatch.setattr(Seq2seq, "text_of", lambda task, x, _: task.tokenizer.decode(x.source))
    command = "generate --max-len 4 --input", write_lines("in.txt", texts), "--model", folder
    assert "were cut" in cli(*command).err
    result, model = cli(*command, "--long-texts windows"), lmkit.load(folder)
    assert "were cut" not in result.err
    parts = parts_that_fit(texts[0], load_tokenizer(str(folder)), 30)
    expected = " ".join(each.strip() for each in model.generate(parts, max_len=4))
    assert result.lines == [expected, *model.generate(texts[1:], max_len=4)]
    assert expected.count(".") == 5
    assert model.generate(texts, max_len=4, long_texts="windows") == result.lines


def test_each_lines_log_probability_is_what_it_has_alone(cli, pretrained):
    texts, model = (
        ["The cat.", " ".join(sentences(30)), "", "A dog."],
        lmkit.load(pretrained("gpt")),
    )
    write_lines("in.txt", texts)
    found = json.loads(cli("score --json --per-line --input in.txt --model", pretrained("gpt")).out)
    assert found["lines"] == [
        {"log_prob": pytest.approx(-x["nll_loss"] * x["tokens"], rel=1e-5), "tokens": x["tokens"]}
        for x in map(model.score, texts)
    ]
