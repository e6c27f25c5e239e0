"""Other ways to store a model's weights, and model folders that are damaged or absurd."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.checkpoints.loading import load_bundle
from tests.peers import random_peer


@pytest.mark.parametrize("kind", ["gpt", "bart"])
def test_shards_and_pickled_weights_load_alike(kind):
    peer = random_peer(kind, "whole")
    for name in ("shards", "pickled"):
        shutil.copytree("whole", name, ignore=shutil.ignore_patterns("*.safetensors"))
    peer.save_pretrained("shards", max_shard_size="20KB")
    assert len(list(Path("shards").glob("*.safetensors"))) > 2
    torch.save(peer.state_dict(), "pickled/pytorch_model.bin")
    whole, *others = (
        load_bundle(name).model.state_dict() for name in ("whole", "shards", "pickled")
    )
    for weights in others:
        torch.testing.assert_close(weights, whole, rtol=0, atol=0)


def edit(section=None, **changes):
    def apply(folder):
        config = json.loads((folder / "config.json").read_text())
        (config[section] if section else config).update(changes)
        (folder / "config.json").write_text(json.dumps(config))

    return apply


def replace(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(format_version=2), "upgrade lmkit"),
        (edit("model", layers=10**9), "--layers must be at most"),
        (edit("model", width=1 << 17, ffn_width=1 << 19), "has the shape"),
        (edit("model", heads="two"), "config.json is damaged"),
        (edit("model", family="xlnet"), "unknown model family"),
        (edit("model", output_layers=[0, 1]), "config.json"),
        (edit("purpose", heads={"rocket": 1}), "such as heads.rocket"),
        (edit("purpose", heads={"classifier": -1}), "config.json is damaged"),
        (edit("purpose", labels=3), "config.json is damaged"),
        (edit("purpose", generation={"beam": 10**6}), "--beam must be at most"),
        (replace("config.json", "[" * 100_000), "not valid JSON"),
        (replace("tokenizer.json", "{}"), "cannot read the tokenizer"),
        (replace("tokenizer_config.json", '{"eos_token": 2}'), "is damaged"),
        (replace("tokenizer_config.json", "{}"), "special token"),
        (replace("model.safetensors", "\xff" * 64), "cannot read the weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "cannot read the weights"),
    ],
)
def test_a_damaged_folder_gets_one_message(damage, message, pretrained, cli):
    damage(shutil.copytree(pretrained("bart") / "checkpoint_best", Path("model")))
    Path("in").write_text("The cat.\n")
    assert message in cli.fails("generate --model model --input in --max-len 3")


def test_code_in_a_model_folder_is_not_run():
    random_peer("bert", "model")
    Path("model/own.py").write_text("open('ran', 'w')")
    edit(auto_map={"AutoModel": "own.Model", "AutoConfig": "own.Config"})(Path("model"))
    assert load_bundle("model").config.family == "bert"
    assert not Path("ran").exists()


def test_layers_that_the_config_leaves_out_are_not_dropped(cli):
    random_peer("bart", "model")
    edit(decoder_layers=2)(Path("model"))
    assert "more layers" in cli.fails("inspect model")


@pytest.mark.parametrize("inputs", [["The cat"], ["The cat", "The dog"]])
def test_a_model_in_use_no_longer_depends_on_its_file(inputs, pretrained):
    model = lmkit.load(lmkit.convert(pretrained("gpt"), "model"))
    before = model.generate(inputs, max_len=5), model.score(inputs[:1])
    with Path("model/model.safetensors").open("r+b") as file:
        file.write(bytes(Path(file.name).stat().st_size))
    assert (model.generate(inputs, max_len=5), model.score(inputs[:1])) == before
