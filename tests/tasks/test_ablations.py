"""What the papers' ablations need: fewer trained blocks, chosen features, an LSTM, no tuning."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lmkit
from lmkit.checkpoints.loading import load_bundle
from tests.support import logged, sentences, weights_of, write_lines


@pytest.fixture
def labelled():
    return write_lines("train.tsv", ["text\tlabel", *(f"{x}\t{len(x) % 2}" for x in sentences(8))])


@pytest.fixture
def tagged():
    rows = (x.split() for x in sentences(8))
    lines = (json.dumps({"words": x, "tags": ["O", "O", "B-A"] + ["O"] * len(x[3:])}) for x in rows)
    return write_lines("train.jsonl", lines)


@pytest.mark.parametrize(("family", "kept"), [("gpt", 0), ("gpt", 1), ("gpt", 2), ("bart", 1)])
def test_only_the_first_blocks_stay_pretrained(family, kept, pretrained, labelled, cli):
    command = "finetune --task classification --lr 0 --max-update 1 --train", labelled
    cli(*command, "--model", pretrained(family), f"--pretrained-layers {kept}")
    before, after = weights_of(pretrained(family), "checkpoint_best"), weights_of("checkpoints")
    for name, weight in before.items():
        is_new = ".blocks." in name and int(name.split(".")[2]) >= kept
        assert torch.equal(weight, after[name][: len(weight)]) != is_new, name
    assert "--pretrained-layers was" in cli.fails(*command, "--model", pretrained(family))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt", "--pretrained-layers 3", "more than the model's 2"),
        ("albert", "--pretrained-layers 1", "share a block"),
        ("gpt", "--pretrained-layers 1 --lora-rank 2", "--lora-rank"),
        ("lstm", "--lora-rank 2", "an LSTM takes none"),
    ],
)
def test_what_does_not_fit_is_refused(family, options, message, pretrained, labelled, cli):
    command = "finetune --task classification --train", labelled, "--model", pretrained(family)
    assert message in cli.fails(*command, options)


@pytest.mark.parametrize(
    ("options", "layers"), [("--feature-layers 0", [0]), ("--feature-layers all", [1, 2])]
)
def test_features_come_from_the_chosen_layers(options, layers, pretrained, tagged, cli):
    command = (
        "finetune --task tagging --max-update 1 --model",
        pretrained("bert"),
        "--train",
        tagged,
    )
    assert "--feature-based" in cli.fails(*command, options)
    cli(*command, "--feature-based", options)
    config = json.loads(Path("checkpoints/checkpoint_last/config.json").read_text())
    assert config["model"]["output_layers"] == layers
    assert weights_of("checkpoints")["heads.bilstm.weight_ih_l0"].size(1) == 48 * len(layers)


def test_a_weighted_sum_of_layers_is_learned_and_applied(pretrained, tagged, cli):
    options = "--feature-based --weighted-sum --feature-layers 0,2 --lr 0.05 --max-update 8"
    cli("finetune --task tagging --model", pretrained("bert"), "--train", tagged, options)
    weights = load_file("checkpoints/checkpoint_last/model.safetensors")
    shares = weights["heads.layer_sum.logits"].softmax(0)
    assert abs(shares[0] - 0.5) > 1e-3

    write_lines("in", ["The red cat"])
    read = "predict --input in --task features --layers 0,2 --model", pretrained("bert")
    found = json.loads(cli(*read).out)
    firsts = [n for n, piece in enumerate(found["tokens"]) if piece.startswith("▁")]
    summed = torch.einsum(
        "nlw,l->nw", torch.tensor(found["features"])[firsts].view(3, 2, 48), shares
    )
    lstm = torch.nn.LSTM(48, 24, 2, bidirectional=True)
    lstm.load_state_dict({name: weights[f"heads.bilstm.{name}"] for name in lstm.state_dict()})
    logits = lstm(summed)[0] @ weights["heads.tagger.output.weight"].T
    expected = (logits + weights["heads.tagger.output.bias"]).softmax(1)
    from_model = lmkit.load("checkpoints").predict(["The red cat"])[0]
    assert from_model["tags"] == [["B-A", "O"][n] for n in expected.argmax(1)]
    mix = load_bundle("checkpoints").model.heads["layer_sum"]
    torch.testing.assert_close(mix(torch.tensor(found["features"])[firsts]), summed)


def test_the_lstm_reads_left_to_right_and_each_text_alone(pretrained, cli):
    texts = ["The red cat sees the owl.", "The red cat sees the owl. The dog feeds it.", "A"]
    command = "predict --task features --input in --model", pretrained("lstm")
    write_lines("in", texts)
    short, long, _ = (torch.tensor(json.loads(x)["features"]) for x in cli(*command).lines)
    torch.testing.assert_close(short, long[: len(short)])
    write_lines("in", ["The red dog sees the owl."])
    assert not torch.allclose(
        torch.tensor(json.loads(cli(*command).out)["features"][-1]), short[-1]
    )
    assert "cannot generate" in cli.fails("generate --input in --model", pretrained("lstm"))


def test_the_lstm_learns_and_is_tuned_with_the_auxiliary_loss(corpus, labelled, cli):
    cli(
        "pretrain --arch lstm-tiny --width 32 --tokens-per-sample 16 --batch-size 16",
        corpus,
        "--max-update 60 --lr 0.01 --dropout 0 --log-interval 10 --save-interval 0",
    )
    assert (
        logged("checkpoints", "valid")[-1]["loss"] < 0.6 * logged("checkpoints", "train")[0]["loss"]
    )
    cli(
        "finetune --task classification --model checkpoints --max-update 1 --save-dir b --train",
        labelled,
    )
    assert "lm_loss" in logged("b", "train")[0]


def test_zero_shot_choices_follow_the_papers_rules(pretrained, cli):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lmkit.convert(pretrained("gpt"), "hf", to="hf")
    peer, tokenizer = (
        AutoModelForCausalLM.from_pretrained("hf"),
        AutoTokenizer.from_pretrained("hf"),
    )

    def mean(given, scored):
        given, scored = (tokenizer.encode(x, add_special_tokens=False) for x in (given, scored))
        ids = torch.tensor([[tokenizer.eos_token_id, *given, *scored]])
        return -peer(ids, labels=torch.tensor([[-100] * (1 + len(given)) + scored])).loss

    question = {
        "context": "The cat sees the owl.",
        "question": "The fox",
        "choices": ["sees", "feeds the hen"],
    }
    schema = {
        "sentence": "The kitten sees the owl and it feeds the hen.",
        "pronoun": "it",
        "candidates": ["the cat", "the red owl"],
    }
    by_rule = [
        [mean("The cat sees the owl. The fox", x) for x in question["choices"]],
        [mean(f"The kitten sees the owl and {x}", "feeds the hen.") for x in schema["candidates"]],
    ]
    for row, means in zip((question, schema), by_rule, strict=True):
        write_lines("in.jsonl", [json.dumps(row)] * 2)
        lines = cli(
            "predict --task zero-shot-choice --input in.jsonl --model", pretrained("gpt")
        ).lines
        expected = torch.stack(means).softmax(0)
        for found in map(json.loads, lines):
            assert found["scores"] == pytest.approx(expected.tolist(), abs=1e-4)
            assert found["choice"] == expected.argmax()
    refused = cli.fails(
        "predict --task zero-shot-choice --input in.jsonl --model", pretrained("bert")
    )
    assert "needs a GPT" in refused
