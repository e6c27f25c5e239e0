"""Replaced-token detection, and distillation."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import lmkit
from lmkit.criteria import distillation
from lmkit.criteria import replaced_token_detection as detection
from tests.support import SMALL, assert_same_weights, logged, sentences, weights_of, write_lines
from tests.tasks.test_every_family import ROWS

DETECT = "pretrain --task rtd --arch deberta-tiny --tokens-per-sample 32 --batch-size 8"


def test_detection_learns_resumes_and_exports(corpus, cli):
    command = DETECT, corpus, SMALL, "--max-update 60 --lr 3e-3 --save-interval 0 --log-interval 10"
    command += ("--paper-init",)  # So that the loss has not fallen before the first update.
    cli(*command, "--save-dir whole")
    first, *_, last = logged("whole", "train")
    assert last["mlm_loss"] < first["mlm_loss"] - 0.3
    assert last["detection_loss"] < 0.8 * first["detection_loss"]
    assert 5 < last["replaced"] < 16
    cli(*command, "--stop-time-hours 0")
    cli(*command)
    assert_same_weights("whole", "checkpoints")

    weights = weights_of("whole", "checkpoint_best")
    table = weights["heads.generator.embedding.weight"] + weights["heads.detector.offsets.weight"]
    peer = transformers.AutoModel.from_pretrained(lmkit.convert("whole", "exported", to="hf"))
    assert torch.equal(peer.get_input_embeddings().weight, table)
    train = write_lines("rows.csv", ["text,label", "The cat.,a", "The dog.,b"])
    tuned = lmkit.finetune(
        model="whole", task="classification", train=train, max_update=1, save_dir="tuned"
    )
    assert not any("generator" in name for name in weights_of(tuned))


def test_the_detectors_loss_leaves_the_generator_alone(corpus, cli):
    for weight in (0, 50):
        cli(
            DETECT,
            corpus,
            SMALL,
            f"--max-update 3 --clip-norm 0 --detection-weight {weight} --save-dir {weight}",
        )
    without, usual = weights_of("0"), weights_of("50")
    changed = [name for name in usual if not torch.equal(without[name], usual[name])]
    assert "heads.detector.offsets.weight" in changed
    assert not any("generator" in name for name in changed)


def test_replacements_are_drawn_from_the_generators_probabilities(pretrained):
    model = lmkit.checkpoints.loading.load_bundle(str(pretrained("bert"))).model
    torch.manual_seed(0)
    state = torch.randn(1, 48)
    drawn = detection._sampled(model, state.expand(40_000, -1))
    shares = drawn.bincount(minlength=model.config.vocab_size) / len(drawn)
    torch.testing.assert_close(shares, model.logits(state).softmax(1)[0], atol=0.004, rtol=0)


def test_the_gaps_are_kl_divergences():
    torch.manual_seed(0)
    ours, theirs = torch.randn(2, 5, 4)
    for gap, kind in (
        (distillation.among_choices, "Categorical"),
        (distillation.for_each_label, "Bernoulli"),
    ):
        made = (getattr(torch.distributions, kind)(logits=x / 3) for x in (theirs, ours))
        torch.testing.assert_close(
            gap(ours, theirs, 3), 9 * torch.distributions.kl_divergence(*made).sum()
        )
    padded = (F.pad(x, (0, 2), value=-torch.inf) for x in (ours, theirs))
    torch.testing.assert_close(
        distillation.among_choices(*padded, 2), distillation.among_choices(ours, theirs, 2)
    )


def test_a_student_follows_its_teacher_and_not_the_labels(cli, pretrained):
    texts = sentences(8)
    write_lines("true.csv", ["text,label", *(f"{x},{'ba'[n % 2]}" for n, x in enumerate(texts))])
    write_lines("false.csv", ["text,label", *(f"{x},{'ab'[n % 2]}" for n, x in enumerate(texts))])
    steps = "finetune --task classification --max-update 80 --lr 3e-3 --dropout 0 --save-interval 0"
    cli(steps, "--train true.csv --save-dir teacher --model", pretrained("bert"))
    command = (
        steps,
        "--train false.csv --arch bert-tiny --rotary --pre-norm --positions 96 --teacher teacher",
        SMALL,
    )
    cli(*command, "--save-dir whole")
    theirs, ours = (
        [x["label"] for x in lmkit.load(name).predict(texts)] for name in ("teacher", "whole")
    )
    assert ours == theirs == ["b", "a"] * 4
    cli(*command, "--stop-time-hours 0")
    assert "--teacher-weight was" in cli.fails(*command, "--teacher-weight 0.5")
    cli(*command)
    assert_same_weights("whole", "checkpoints")

    other = "finetune --task classification --arch bert-tiny --save-dir other", SMALL
    write_lines("more.csv", ["text,label", "a,a", "b,c"])
    assert "lacks the label 'c'" in cli.fails(*other, "--train more.csv --teacher teacher")
    assert "was trained for masked-lm" in cli.fails(
        *other, "--train true.csv --teacher", pretrained("bert")
    )
    refusal = cli.fails(*other, "--train true.csv --teacher teacher")
    assert "reads at most 96 tokens; set --max-positions" in refusal
    assert "without --teacher" in cli.fails(*other, "--train true.csv --teacher-weight 1")


@pytest.mark.parametrize(
    "task", [*sorted(ROWS.keys() - {"embedding"}), "multi-label", "pretraining"]
)
def test_a_model_has_nothing_to_learn_from_itself(task, corpus, pretrained):
    options = {"max_update": 1, "dropout": 0, "warmup_updates": 0, "lr": 1e-2}
    if task == "pretraining":
        train, options["data"] = lmkit.pretrain, corpus
    else:
        rows = ROWS.get(task) or [{"text": "a", "labels": ["x", "y"]}, {"text": "b", "labels": []}]
        train = lmkit.finetune
        options |= {"task": task, "train": write_lines("rows.jsonl", map(json.dumps, rows))}
        options["lossy_targets"] = task == "seq2seq" or None
    first = train(
        model=pretrained("bart" if task == "seq2seq" else "bert"), save_dir="first", **options
    )
    train(model=first, teacher=first, **options | {"max_update": 2}, log_interval=1)
    before, after = (line["teacher_loss"] for line in logged("checkpoints", "train"))
    assert before == pytest.approx(0, abs=1e-6)
    assert after > 5e-6


def test_a_gpt_teacher_has_to_read_pairs_in_the_students_orders(cli, pretrained):
    write_lines("train.csv", ["text1,text2,score", "The cat.,A dog.,1", "A dog.,It rests.,2"])
    run = ("finetune --task regression --train train.csv --max-update 1 --model", pretrained("gpt"))
    cli(*run, "--no-symmetric --save-dir one-order")
    assert "differ in --symmetric" in cli.fails(*run, "--teacher one-order --save-dir refused")
    cli(*run, "--save-dir both")
    cli(*run, "--teacher both --symmetric")


def test_a_run_resumes_with_a_teacher_that_has_moved_but_not_with_another(cli, classifier):
    write_lines("train.csv", ["text,label", "The cat.,0", "A dog.,1"])
    run = "finetune --task classification --train train.csv --model", classifier
    cli(*run, "--max-update 1 --lr 1e-2 --warmup-updates 0 --save-dir other")
    cli(*run, "--max-update 1 --teacher", classifier)
    assert "--teacher was" in cli.fails(*run, "--max-update 2 --teacher other")
    cli(*run, "--max-update 2 --teacher", lmkit.convert(classifier, "moved"))


def test_a_teachers_values_are_taken_in_the_students_units(cli, pretrained):
    texts, run = ["The cat.", "A dog."], "finetune --task regression --max-update 1 --lr 0"
    write_lines("low.csv", ["text,score", "The cat.,1", "A dog.,5"])
    write_lines("high.csv", ["text,score", "The cat.,10", "A dog.,30"])
    cli(run, "--train low.csv --save-dir teacher --model", pretrained("bert"))
    cli(run, "--train high.csv --valid high.csv --teacher teacher --model", pretrained("bert"))
    ours, theirs = (
        torch.tensor([x["value"] for x in lmkit.load(name).predict(texts)])
        for name in ("checkpoints", "teacher")
    )
    expected = F.mse_loss(ours, theirs).item() / 10**2
    assert logged("checkpoints", "valid")[-1]["teacher_loss"] == pytest.approx(expected, rel=1e-4)
