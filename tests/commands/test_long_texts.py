"""Sources that are longer than the model, and the log-probabilities of lines."""

import json
import random

import pytest

import lmkit
from lmkit.checkpoints.loading import load_tokenizer
from lmkit.models.model import SingleStack
from lmkit.tasks.finetuning.seq2seq import Seq2seq
from lmkit.tokenization.long_texts import parts_that_fit
from tests.release.runs import FOLDER
from tests.support import logged, sentences, write_lines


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
    assert "were cut" in cli(*command, "--long-texts cut").err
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


@pytest.mark.parametrize("members", [1, 2])
def test_windows_go_through_the_model_within_its_limit(members, classifier, monkeypatch):
    lmkit.finetune(
        model=classifier, train=classifier.parent / "train.csv", task="classification", max_update=2
    )
    models, texts = [classifier, "checkpoints"][:members], [" ".join(sentences(60)), "The cat."]
    whole = lmkit.load(models, max_tokens=10**6).predict(texts, long_texts="windows")
    sizes, forward = [], SingleStack.forward
    monkeypatch.setattr(
        SingleStack,
        "forward",
        lambda self, x, *rest: sizes.append(len(x.ids)) or forward(self, x, *rest),
    )
    parts = lmkit.load(models, max_tokens=200).predict(texts, long_texts="windows")
    assert max(sizes) <= 200 < sum(sizes) / 5
    assert [x["scores"] for x in parts] == [pytest.approx(x["scores"], abs=1e-5) for x in whole]


def test_training_on_windows_takes_a_bounded_sample_of_them(cli, classifier):
    write_lines("in.csv", ["text,label", f"{' '.join(sentences(2000))},0", "The cat.,1"])
    cli(
        "finetune --task classification --train in.csv --long-texts windows --max-update 1 --model",
        classifier,
    )
    assert logged("checkpoints", "train")[-1]["tokens"] < 9000


@pytest.mark.parametrize("command", ["predict", "search --corpus short.txt"])
def test_the_notice_about_cut_inputs_counts_all_of_them(command, cli, classifier):
    write_lines("short.txt", ["cat"])
    write_lines("in.txt", ["cat " * 200, "cat", "cat"] * 4)
    said = cli(command, "--input in.txt --buffer-size 5 --long-texts cut --model", classifier).err
    assert (said.count("are cut"), "4 of 12" in said) == (1, True)
