"""LoRA adapters for PEFT, models stored in int8, and the model card of each export."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import lmkit
from tests.checkpoints.test_successor_heads import inputs
from tests.peers import random_peer
from tests.support import run_card, sentences, write_lines
from tests.tasks.test_every_family import ROWS

LORA = {"lora_rank": 2, "max_update": 3, "lr": 3e-2}


def tuned(kind, task, **options):
    # transformers' cache fails for a T5 whose decoder is the deeper stack.
    random_peer(kind, Path("model"), **{"num_layers": 3} if kind == "t5" else {})
    train = write_lines("train.jsonl", map(json.dumps, ROWS[task]))
    return lmkit.finetune(model="model", task=task, train=train, **{"max_update": 1} | options)


@pytest.mark.parametrize(
    ("kind", "task", "auto", "options"),
    [
        ("bert", "classification", "SequenceClassification", {}),
        ("roberta", "regression", "SequenceClassification", {"lora_targets": "key,output"}),
        ("distilbert", "tagging", "TokenClassification", {}),
        ("deberta", "classification", "SequenceClassification", {}),
        ("modernbert", "classification", "SequenceClassification", {}),
        ("albert", "span-qa", "QuestionAnswering", {}),
        ("gpt2", "seq2seq", "CausalLM", {"lora_targets": "query,value,feed-forward"}),
        ("bart", "seq2seq", "Seq2SeqLM", {"lora_targets": "query,value,feed-forward"}),
        ("t5", "seq2seq", "Seq2SeqLM", {}),
        ("bart", "seq2seq", "Seq2SeqLM", {"add_tokens": "tokens"}),
    ],
    ids=str,
)
def test_peft_gives_with_the_adapter_what_the_merged_model_gives(kind, task, auto, options):
    write_lines("tokens", ["w5w6"])
    run = tuned(kind, task, **LORA, **options)
    folder, loader = (
        lmkit.convert(run, "out", to="peft"),
        getattr(transformers, f"AutoModelFor{auto}"),
    )
    merged = loader.from_pretrained(lmkit.convert(run, "merged", to="hf"))
    base = loader.from_pretrained("model", num_labels=merged.config.num_labels)
    base.resize_token_embeddings(merged.config.vocab_size)
    given = inputs(kind, [5, 9, merged.config.vocab_size - 1], [7])
    given |= {"decoder_input_ids": torch.tensor([[2, 0, 8]])} if "Seq2" in auto else {}
    before = base(**given)[0]
    adapted = peft.PeftModel.from_pretrained(base, folder)
    torch.testing.assert_close(adapted(**given)[0], merged(**given)[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(before, merged(**given)[0], atol=1e-3)
    assert str(Path.cwd()) not in "".join(x.read_text() for x in folder.glob("*.json"))
    Path("model").rename(folder / "model")
    assert run_card(folder)


def test_only_a_lora_model_has_an_adapter(classifier, cli):
    assert "trained with --lora-rank" in cli.fails("convert --to peft", classifier, "out")
    assert "--precision does not apply" in cli.fails("convert --to hf --precision int8 a b")


def test_a_model_stored_in_int8_is_small_and_runs_as_int8_does(hub):
    name, texts = hub("sentence-transformers/all-MiniLM-L6-v2"), sentences(8)
    folder = lmkit.convert(name, "out", precision="int8")
    assert (folder / "model.safetensors").stat().st_size < 25e6
    exact = lmkit.load(name).encode(texts)
    for precision in (None, "fp32"):
        assert (lmkit.load(folder, precision=precision).encode(texts) * exact).sum(1).min() > 0.995
    np.testing.assert_array_equal(
        lmkit.load(folder).encode(texts), lmkit.load(folder, precision="int8").encode(texts)
    )


@pytest.mark.parametrize("to", ["lmkit", "hf"])
@pytest.mark.parametrize(
    ("kind", "task"),
    [
        *(("bert", task) for task in ROWS if task != "seq2seq"),
        ("bart", "seq2seq"),
        ("gpt2", "seq2seq"),
    ],
)
def test_the_example_in_a_card_runs(kind, task, to):
    assert run_card(lmkit.convert(tuned(kind, task), "out", to=to))


@pytest.mark.parametrize("to", ["lmkit", "hf"])
@pytest.mark.parametrize("family", ["bert", "gpt", "bart"])
def test_the_example_for_a_pretrained_model_runs(pretrained, family, to):
    assert run_card(lmkit.convert(pretrained(family), "out", to=to))


def test_a_card_tells_of_the_run_and_not_of_the_machine_or_the_text(pretrained, cli):
    (folder := Path("secret-customer").resolve()).mkdir()
    rows = [f"{text},{'yes' if 'owl' in text else 'no'}" for text in sentences(30)]
    train = write_lines(folder / "rows.csv", ["text,label", *rows])
    cli(
        "finetune --task classification --max-update 2 --lr 0.003 --model",
        pretrained("bert"),
        "--train",
        train,
        "--valid",
        train,
        "--save-dir",
        folder / "run",
    )
    cli("convert --to hf", folder / "run", "out")
    card = ModelCard.load("out/README.md")
    assert card.data.library_name == "transformers"
    for fact in (
        "on 30 records",
        "bert-tiny",
        "Its labels are 'no', 'yes'",
        "| accuracy |",
        "0.003",
    ):
        assert fact in card.text
    for file in Path("out").iterdir():
        content = file.read_bytes()
        assert b"secret-customer" not in content
        assert str(Path.cwd().parent).encode() not in content
        assert sentences(1)[0].encode() not in content
