"""Whatever tuning changes, the guards against a changed model notice."""

from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.checkpoints.loading import load_bundle
from tests.peers import random_peer
from tests.support import write_lines


@pytest.mark.parametrize("family", ["gpt", "bert", "bart"])
def test_every_weight_counts_and_each_third_of_a_fused_one(family, pretrained):
    bundle = load_bundle(str(pretrained(family)))
    seen = {bundle.digest()}
    for name, weight in bundle.model.state_dict().items():
        for part in () if name.startswith("pooler.") else weight.chunk(3):
            part += 1
            digest = bundle.digest()
            assert digest not in seen, name
            seen.add(digest)


def test_a_base_whose_queries_alone_have_changed_is_refused(cli, pretrained):
    write_lines("train.csv", ["text,label", "The cat.,0", "A dog.,1"])
    tune = "finetune --task classification --train train.csv --max-update 2 --lora-rank 2"
    cli("convert", pretrained("bert"), "base")
    cli(tune, "--model base --lora-targets query --lr 1e-2 --save-dir other")
    cli(tune, "--model base")
    Path("checkpoints/checkpoint_last/model.safetensors").unlink()
    Path("base").rename("earlier")
    cli("convert other base")
    assert "is no longer the model" in cli.fails("predict --input train.csv")


def test_a_vocabulary_head_that_the_base_lacks_is_trained_and_kept_with_the_adapter(cli):
    random_peer("mpnet", Path("bare"), "MPNetModel")
    write_lines("pairs.csv", ["source,target", "w5 w6,w7", "w8,w9 w5"])
    cli("finetune --task seq2seq --train pairs.csv --max-update 3 --lora-rank 2 --model bare")
    whole = lmkit.load("checkpoints").generate("w5", max_len=4)
    head = load_bundle("checkpoints").model.vocabulary_head
    assert not torch.equal(head.bias, torch.zeros_like(head.bias))
    Path("checkpoints/checkpoint_last/model.safetensors").unlink()
    assert lmkit.load("checkpoints").generate("w5", max_len=4) == whole
