"""--keep-layers and --keep-decoder-layers, against transformers with blocks taken out."""

import pytest
import torch
import transformers

import lmkit
from lmkit.checkpoints.loading import load_bundle
from lmkit.models.building import family_of
from lmkit.models.students import evenly_spaced
from lmkit.registry import architectures
from tests.peers import random_peer
from tests.support import logged, sentences, write_lines


def test_blocks_are_evenly_spaced_and_keep_their_kind():
    bert, modern = (family_of(architectures[x].config) for x in ("bert-base", "modernbert-base"))
    assert evenly_spaced(6, 12, bert) == [0, 2, 4, 7, 9, 11]
    assert [evenly_spaced(count, 3, bert) for count in (1, 2, 3)] == [[0], [0, 2], [0, 1, 2]]
    for count in range(1, 23):
        kept = evenly_spaced(count, 22, modern)
        assert kept == sorted(set(kept))
        assert [layer % 3 == 0 for layer in kept] == [place % 3 == 0 for place in range(count)]


def test_a_student_is_the_model_without_the_other_blocks(cli):
    peer = random_peer("bart", "base", encoder_layers=5, decoder_layers=4)
    write_lines("train.csv", ["source,target", "w5 w6,w7"])
    command = "finetune --task seq2seq --model base --train train.csv --lr 0 --max-update 1"
    cli(command, "--keep-layers 3 --keep-decoder-layers 2")
    cli("convert --to hf checkpoints student")
    for stack, kept in ((peer.model.encoder, (0, 2, 4)), (peer.model.decoder, (0, 3))):
        stack.layers = torch.nn.ModuleList(stack.layers[n] for n in kept)
    student = transformers.AutoModelForSeq2SeqLM.from_pretrained("student")
    ids = {"input_ids": torch.tensor([[0, 5, 6, 2]]), "use_cache": False}
    torch.testing.assert_close(student(**ids).logits, peer(**ids).logits)
    assert "different run (--keep-layers was 3" in cli.fails(command, "--keep-layers 2")
    assert "more than the model's 4" in cli.fails(command, "--keep-decoder-layers 5 --save-dir x")


@pytest.mark.parametrize("kind", ["albert", "deberta", "modernbert", "gpt2", "t5", "mpnet"])
def test_every_kind_of_stack_can_be_cut(kind, cli):
    random_peer(kind, "base")
    write_lines("train.csv", ["text,label", "w5 w6,a", "w7,b"])
    command = "finetune --task classification --model base --train train.csv --max-update 1"
    cli(command, "--keep-layers 1")
    assert load_bundle("checkpoints").config.layers == 1
    if kind == "gpt2":
        assert "use --keep-layers" in cli.fails(command, "--keep-decoder-layers 1 --save-dir x")


def test_one_command_distils_a_teacher(classifier, cli):
    rows = [f"{text},{number % 2}" for number, text in enumerate(sentences(8))]
    write_lines("t.csv", ["text,label", *rows])
    options = "--task classification --train t.csv --valid t.csv --max-update 30 --lr 3e-3"
    cli("finetune --keep-layers 1 --teacher-weight 1 --teacher", classifier, options)
    first, *_, last = logged("checkpoints", "valid")
    assert first["update"] == 0
    assert last["teacher_loss"] < first["teacher_loss"] / 2
    assert lmkit.load("checkpoints").bundle.config.layers == 1
    assert "--keep-layers 1, taught by run" in cli("inspect checkpoints").out
