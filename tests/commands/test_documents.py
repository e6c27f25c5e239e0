"""By default, every token of an input reaches the model."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

import lmkit
from lmkit import progress
from lmkit.checkpoints.loading import load_tokenizer
from lmkit.data.store import DataFolder
from lmkit.io.readers.records import Choice
from lmkit.models.model import EncoderDecoder
from tests.peers import random_peer, set_generation
from tests.release.runs import FOLDER
from tests.support import ANIMALS, COLOURS, ROOT, SMALL, logged, sentences, write_lines

VERDICTS = ["The claim was rejected.", "We gladly pay it."]
LONG = " ".join(sentences(12))
PAIRS, WHOLE_WORDS = "--trainpref x -s a -t b", "--tokenizer-type wordpiece --vocab-size 200"


def write_pairs(pairs):
    for language, side in zip("ab", zip(*pairs, strict=True), strict=True):
        write_lines(f"x.{language}", side)


def test_a_huge_text_has_the_tokens_that_it_has_in_one_piece(corpus, monkeypatch):
    tokenizer, texts = load_tokenizer(str(corpus)), ["The cat.", LONG * 3, ""]
    expected = tokenizer.encode(texts)
    monkeypatch.setattr("lmkit.tokenization.tokenizer._CHARACTERS_AT_ONCE", 100)
    assert tokenizer.encode(texts) == expected


def ending_with(word, seed, count):
    return " ".join([*random.Random(seed).choices(ANIMALS, k=count), *[word] * (count // 9)])


@pytest.mark.hub
@pytest.mark.slow  # Its short form, with tiny models, is in tasks/test_overfitting.py.
def test_a_classifier_learns_a_label_that_shows_only_at_the_end(hub, cli):
    for name, count in (("train", 240), ("valid", 40)):
        rows = [
            f"{' '.join(sentences(6, count + n))} {VERDICTS[n % 2]},{n % 2}" for n in range(count)
        ]
        write_lines(f"{name}.csv", ["text,label", *rows])
    command = "finetune --task classification --train train.csv --valid valid.csv --batch-size 8"
    command += " --max-positions 32 --max-update 30 --save-interval 0 --model "
    command += hub("sentence-transformers/all-MiniLM-L6-v2")
    cli(command, "--save-dir whole")
    cli(command, "--save-dir cut --long-texts cut")
    assert (
        logged("cut", "valid")[-1]["accuracy"] < 80 < 95 < logged("whole", "valid")[-1]["accuracy"]
    )
    assert "are cut" in cli("predict --input valid.csv --model cut").err
    assert "are cut" not in cli("predict --input valid.csv --model whole").err


def numbers_in(value):
    if isinstance(value, dict | list | np.ndarray):
        parts = value.values() if isinstance(value, dict) else value
        return [x for part in parts for x in numbers_in(part)]
    return [] if isinstance(value, str) else [float(value)]


@pytest.mark.parametrize(
    ("model", "options", "framed"),
    [
        ("bert", {"task": "embedding"}, str),
        ("bert", {"task": "embedding", "prompt": "the owl: "}, lambda x: ("The cat.", x)),
        ("bert", {"task": "features"}, str),
        ("gpt", {"task": "zero-shot", "labels": "cat,dog"}, str),
        ("gpt", {"task": "zero-shot-choice"}, lambda x: (x, ["The cat.", "The dog."])),
        ("regression", {}, lambda x: ("The cat.", x)),
        ("few-shot", {}, str),
    ],
)
def test_every_stretch_of_a_text_bears_on_a_prediction(model, options, framed, pretrained):
    stored = [*FOLDER.glob(f"models/{model}"), *ROOT.glob(f"tests/release/release2/models/{model}")]
    folder = pretrained(model) if model in ("bert", "gpt") else stored[0]
    changed = [LONG.replace(each, "The yak yak yak.") for each in sentences(12)[::5]]
    inputs = list(map(framed, [LONG, *changed]))

    def results(long_texts, **limits):
        found = lmkit.load(folder, **limits).predict(inputs, long_texts=long_texts, **options)
        return [numbers_in(each) for each in found]

    first, *others = whole = results("windows", max_tokens=10**6)
    assert first not in others
    assert results("windows", max_tokens=100) == [pytest.approx(x, abs=1e-4) for x in whole]
    first, *others = results("cut", batch_size=1)
    assert first in others


def test_each_choice_is_read_with_all_of_its_context(cli):
    row = {"context": " ".join(ANIMALS), "choices": COLOURS, "label": 0}
    write_lines("train.jsonl", [json.dumps(row)] * 4)
    command = "finetune --task multiple-choice --train train.jsonl --arch bert-tiny --positions 24"
    cli(command, SMALL, WHOLE_WORDS, "--max-update 1")
    model, context = lmkit.load("checkpoints"), ending_with("red", 0, 60)
    columns = model.task.schema.encode(
        [Choice(context, "owl?", ("a", "b"), 0)], model.task.tokenizer
    )
    batch = model.task.examples(columns).batch(0, 0, np.arange(1))
    assert batch.text_counts.tolist() == [2]
    windows = np.split(batch.tokens.ids.numpy(), batch.tokens.starts[1:])
    texts = list(map(model.task.tokenizer.decode, windows[: batch.window_counts[0]]))
    assert texts[0].startswith(context[:20]) and context[-20:] in texts[-1]
    inputs = [(context, "owl?", ["cat", "dog", "hen"]), ("cat", "owl?", ["cat", "dog"])]
    expected = [pytest.approx(x["scores"], abs=1e-6) for x in model.predict(inputs)]
    assert [
        x["scores"] for x in lmkit.load("checkpoints", max_tokens=50).predict(inputs)
    ] == expected


def test_stored_models_and_data_folders_keep_cutting(cli, pretrained):
    write_lines("in.txt", [LONG])
    assert "were cut" in cli("generate --input in.txt --model", FOLDER / "models/transformer").err
    assert "are cut" in cli("predict --input in.txt --model", FOLDER / "models/embedding").err
    write_lines("in.csv", ["text,label", f"{LONG},0", "The cat.,1"])
    cli("preprocess --task classification --train in.csv --tokenizer", pretrained("bert"))
    command = "finetune --max-update 1 --model", pretrained("bert"), "--save-dir"
    assert "are cut" not in cli(*command, "new").err
    manifest = json.loads((path := Path("data-bin/manifest.json")).read_text())
    del manifest["for_whole_texts"]
    path.write_text(json.dumps(manifest))
    assert "are cut" in cli(*command, "old").err
    assert "are cut" in cli("predict --model new --dataset glue/sst-2 --input in.txt").err


def test_the_decoder_attends_to_all_windows_as_transformers_would(tmp_path):
    theirs, rng = random_peer("bart", tmp_path, max_position_embeddings=24), random.Random(0)
    set_generation(tmp_path, {"eos_token_id": 2, "decoder_start_token_id": 2})
    model, sources = lmkit.load(tmp_path), [rng.choices(range(8, 40), k=n) for n in (66, 5, 44)]
    generation = model.generation(sources, model.generation_config({"max_len": 8}))
    for ids, (output,) in zip(sources, generation.run(), strict=True):
        windows = [torch.tensor([[0, *ids[n : n + 22], 2]]) for n in range(0, len(ids), 22)]
        states = torch.cat([theirs.get_encoder()(x).last_hidden_state for x in windows], 1)
        tokens = output.hypothesis.tokens
        read = torch.tensor([[2, *tokens[:-1]]])
        logits = theirs(encoder_outputs=BaseModelOutput(states), decoder_input_ids=read).logits[0]
        expected = logits.log_softmax(1)[range(len(tokens)), tokens].tolist()
        assert output.hypothesis.log_probs == pytest.approx(expected, abs=1e-4)
        # Scoring takes training's way through the model.
        logits = theirs(
            encoder_outputs=BaseModelOutput(states), decoder_input_ids=torch.tensor([[2, 0, 9, 8]])
        ).logits[0, 1:]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([9, 8, 2])).item()
        text = " ".join(f"w{token}" for token in ids)
        assert model.score(text, "w9 w8")["nll_loss"] == pytest.approx(loss, abs=1e-4)


def test_a_source_beyond_all_windows_is_condensed_in_rounds(pretrained, monkeypatch):
    monkeypatch.setattr("lmkit.tasks.finetuning.seq2seq.TOKENS_AT_ONCE", 200)
    model, read, encode = lmkit.load(pretrained("bart")), [], EncoderDecoder.encode

    def noting(own, source):
        read.extend(np.split(source.ids.numpy(), source.whole_lengths.cumsum()[:-1]))
        return encode(own, source)

    monkeypatch.setattr(EncoderDecoder, "encode", noting)
    with progress.quiet() as notices:
        model.generate(" ".join(sentences(60)), min_len=20, max_len=20)
    seen = ["".join(model.bundle.tokenizer.decode(ids).split()) for ids in read]
    assert all(any("".join(x.split()) in each for each in seen) for x in sentences(60))
    assert max(map(len, read)) <= 206
    assert not any("were cut" in notice for notice in notices)


def test_training_reads_a_long_source_as_generation_does(cli):
    words = COLOURS[:2] * 4
    rows = [(ending_with(word, n, 30), word) for n, word in enumerate(words)]
    write_pairs(rows)
    command = "finetune --arch bart-tiny --positions 16 --max-update 2"
    cli(command, PAIRS, SMALL, WHOLE_WORDS, "--dropout 0 --source-prefix elk")
    model = lmkit.load("checkpoints")
    (request,) = model.generation([rows[0][0]], model.generation_config({})).requests
    windows = np.split(request.prompt.source, request.prompt.window_starts)
    assert len(windows) > 1
    assert all(model.bundle.tokenizer.decode(ids).startswith("elk") for ids in windows)
    trained = model.task.examples(DataFolder(Path("checkpoints/lmkit-data")).open("train"))
    assert trained.example(0, 0, 0).sequences[0].source.tolist() == request.prompt.source.tolist()


def test_translation_drops_long_pairs_and_goes_by_sentence(cli):
    write_pairs([*zip(sentences(6), sentences(6, 1), strict=True), (LONG, "A."), ("A.", LONG)])
    command = "finetune --task translation --arch bart-tiny --positions 64 --max-update 30", SMALL
    said = cli(*command, PAIRS, "--decoder-layers 2 --max-len 6 --min-len 3").err
    assert ("2 of 8 pairs are dropped" in said, "are cut" in said) == (True, False)
    model, (one, two, three) = lmkit.load("checkpoints"), sentences(3)
    assert (model.bundle.config.layers, model.bundle.config.decoder_layers) == (1, 2)
    first, second, third = (x.strip() for x in model.generate([one, two, three]))
    expected = f"  {first} {second}\n\n\t{third}"
    document = f"  {one} {two}\n\n\t{three}"
    assert model.generate(document) == expected
    write_lines("in.txt", [document])
    for options in ("", "--whole-files"):
        assert cli("generate --input in.txt", options).out == expected + "\n"
    assert len(model.generate(document, nbest=2)) == 2
    write_pairs([(LONG, "A.")])
    assert "every pair has a source of over" in cli.fails(*command, PAIRS, "--save-dir other")


@pytest.mark.hub
def test_t5_translates_by_sentence_when_its_prefix_asks(hub):
    model, prefix = lmkit.load(hub("google-t5/t5-small")), "translate English to German: "
    texts = ["The house is small.", "Dr. Smith is in the garden.", "We like it."]
    expected = " ".join(model.generate([prefix + text for text in texts], long_texts="cut"))
    assert model.generate(prefix + " ".join(texts)) == expected
    assert model.generate(" ".join(texts), source_prefix=prefix) == expected
    summary = "summarize: " + " ".join(texts)
    assert model.generate(summary) == model.generate(summary, long_texts="cut")
