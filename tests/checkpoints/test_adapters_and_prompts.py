"""What lies beside a published model's weights changes its results, and is applied."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses

import lmkit
from tests.checkpoints.test_published_settings import TEXTS, edit, published
from tests.peers import random_peer
from tests.support import logged, write_lines


def adapted(kind, model_class, **settings):
    model = peft.get_peft_model(
        random_peer(kind, "model", model_class), peft.LoraConfig(r=4, **settings)
    )
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.2 * torch.randn_like(weight)
    model.save_pretrained("model")
    return model.eval()


@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "lora_alpha": 3, "target_modules": "all-linear"},
        {"use_dora": True, "bias": "all"},
        {"rank_pattern": {"v": 2, "value": 2}, "alpha_pattern": {"v": 5, "value": 5, "c_attn": 1}},
    ],
    ids=["plain", "rslora", "dora", "patterns"],
)
def test_a_peft_adapter_beside_its_base_is_applied(kind, settings):
    name = {"bert": "Bert", "gpt2": "GPT2", "t5": "T5"}[kind] + "ForSequenceClassification"
    peer = adapted(kind, name, task_type="SEQ_CLS", **settings)
    ids = torch.tensor([{"bert": [0, 5, 9, 2], "gpt2": [5, 9], "t5": [5, 9, 2]}[kind]])
    expected = peer(input_ids=ids).logits[0].softmax(0).tolist()
    assert list(lmkit.load("model").predict("w5 w9")["scores"].values()) == pytest.approx(
        expected, abs=1e-4
    )


def test_an_adapter_that_cannot_be_applied_is_refused(cli):
    adapted("bert", "BertModel", target_modules=["word_embeddings"])
    assert "merge_and_unload" in cli.fails("inspect model")
    edit("model/adapter_config.json", peft_type="IA3")
    assert "IA3" in cli.fails("inspect model")
    Path("model/config.json").unlink()
    assert "PEFT adapter with no model beside it" in cli.fails("inspect model")


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_cross_encoders_prompt_is_used_and_kept(kind, cli):
    published(kind, "ForSequenceClassification", num_labels=1)
    CrossEncoder("theirs", prompts={"a": "the owl: "}, default_prompt_name="a").save("prompted")
    pair, raw = (TEXTS[0], "saw a cat"), {"activation_fn": torch.nn.Identity()}
    expected = CrossEncoder("prompted").predict(pair, **raw)
    assert expected != pytest.approx(CrossEncoder("theirs").predict(pair, **raw), abs=1e-3)
    assert lmkit.load("prompted").predict(pair)["value"] == pytest.approx(expected, abs=1e-4)
    write_lines("in.csv", ["text1,text2,score", "a,b,1", "b,a,-1"])
    cli(
        "finetune --model prompted --train in.csv",
        "--max-update 1 --lr 0",
    )
    assert "not put the prompt 'the owl: '" in cli("convert --to hf checkpoints back").err
    assert CrossEncoder("back").predict(pair) == pytest.approx(expected, abs=1e-4)
    plain = CrossEncoder(str(lmkit.convert("theirs", "plain", to="hf"))).predict(pair)
    assert plain == pytest.approx(lmkit.load("theirs").predict(pair)["value"], abs=1e-4)


@pytest.mark.parametrize(("kind", "pooled"), [("bert", True), ("roberta", True), ("bert", False)])
def test_an_embedding_model_trains_with_its_prompts_and_keeps_them(kind, pooled, cli):
    published(kind)
    peer = SentenceTransformer("theirs", prompts={"query": "cat: ", "document": "the new owl: "})
    peer[1].include_prompt = pooled
    peer.save("prompted")
    queries, documents = ["saw a cat", "the owl"], ["Schön schon", "a new cat"]
    write_lines("in.csv", ["query,document", *map(",".join, zip(queries, documents, strict=True))])
    cli(
        "finetune --task embedding --model prompted --train in.csv --valid in.csv",
        "--max-update 1 --lr 0",
    )
    sides = [
        peer.encode(x, prompt_name=name, convert_to_tensor=True)
        for x, name in ((queries, "query"), (documents, "document"))
    ]
    loss = losses.MultipleNegativesRankingLoss(peer).compute_loss_from_embeddings(sides, None)
    assert logged("checkpoints", "valid")[-1]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    found = lmkit.load("checkpoints").encode(queries, prompt_name="query")
    np.testing.assert_allclose(found, sides[0], atol=1e-4)


def test_a_loss_on_cosines_refuses_another_similarity(cli, pretrained):
    write_lines("in.csv", ["text1,text2,score", "cat,dog,1", "owl,fox,0"])
    run = "finetune --task embedding --train in.csv --max-update 1 --similarity dot --model"
    assert "--similarity cosine" in cli.fails(run, pretrained("bert"))
    cli(run, pretrained("bert"), "--normalize")


def test_an_export_says_what_transformers_will_do_differently(cli, pretrained):
    write_lines("in.csv", ["text,label", "cat,a", "dog,b"])
    write_lines("in.conll", ["U.S. B-A", "cat O"])
    for name, options, said in (
        ("plain", "classification --train in.csv --long-texts cut", None),
        ("windows", "classification --train in.csv", "reads in windows"),
        ("tagger", "tagging --train in.conll", "split raw text into words"),
        ("documents", "tagging --train in.conll --context document", "its document"),
    ):
        cli(
            "finetune --max-update 1 --save-dir",
            name,
            "--task",
            options,
            "--model",
            pretrained("bert"),
        )
        notes = cli("convert --to hf", name, f"{name}-hf").err
        assert said in notes if said else "transformers will" not in notes


@pytest.mark.hub
def test_targets_that_t5_could_never_write_are_refused(hub, cli):
    rows = [{"source": "Oslo", "target": '{"town": "Oslo"}\nnext…'}]
    write_lines("in.jsonl", map(json.dumps, rows))
    run = (
        "finetune --task seq2seq --train in.jsonl --max-update 1 --model",
        hub("google-t5/t5-small"),
    )
    assert r"cannot write: \n { }." in cli.fails(*run)


def test_what_a_model_is_taught_to_write_comes_back(cli):
    published("bart", "ForConditionalGeneration")
    tokenizer = transformers.AutoTokenizer.from_pretrained("theirs")
    tokenizer.add_special_tokens({"additional_special_tokens": ["[E1]"]})
    tokenizer.save_pretrained("theirs")
    write_lines("in.jsonl", [json.dumps({"source": "cat", "target": (target := "{[E1]é\n}")})])
    cli(
        "finetune --task seq2seq --model theirs --train in.jsonl --max-update 60",
        "--lr 1e-2 --dropout 0 --save-interval 0",
    )
    assert lmkit.load("checkpoints").generate("cat") == target
