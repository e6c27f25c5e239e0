"""Zero-shot labels, and pairs that have none."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression

import lmkit
from lmkit.criteria.in_batch import InBatch, InBatchOptions
from lmkit.tasks.finetuning.few_shot import logistic_regression
from tests.support import ANIMALS, COLOURS, assert_same_weights, logged, weights_of, write_lines

TEXTS = ["The striker scored twice in the final.", "Shares fell after the bank's report."]
LABELS = ["sport", "money and markets", "gardening"]


@pytest.fixture(
    params=["tiny", pytest.param("published", marks=[pytest.mark.hub, pytest.mark.slow])]
)
def name(request, hub, pretrained):
    if request.param == "published":
        return hub("facebook/bart-large-mnli")
    write_lines(
        "nli.csv", ["premise,hypothesis,label", "a,sport,entailment", "a,money,contradiction"]
    )
    options = {"task": "classification", "train": "nli.csv", "max_update": 30, "lr": 3e-3}
    return str(lmkit.convert(lmkit.finetune(model=pretrained("bart"), **options), "nli", to="hf"))


def test_an_entailment_model_scores_as_in_transformers_pipeline(name, cli):
    write_lines("in.txt", TEXTS)
    lines = cli(
        "predict --task zero-shot --input in.txt --model", name, ["--labels", ",".join(LABELS)]
    ).lines
    pipeline = transformers.pipeline("zero-shot-classification", name)
    for ours, theirs in zip(
        map(json.loads, lines),
        pipeline(TEXTS, LABELS, hypothesis_template="This is about {}."),
        strict=True,
    ):
        assert ours["label"] == theirs["labels"][0]
        assert ours["scores"] == pytest.approx(
            dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=1e-4
        )


@pytest.mark.hub
def test_a_gpt_scores_the_continuation(hub):
    name = hub("distilbert/distilgpt2")
    ours = lmkit.load(name).predict(
        TEXTS[0], task="zero-shot", labels=LABELS, template="It is about {}"
    )
    peer, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    start, means = tokenizer(f"{tokenizer.eos_token}{TEXTS[0]} It is about").input_ids, []
    for ending in (tokenizer(f" {label}").input_ids for label in LABELS):
        ids, gold = torch.tensor([start + ending]), torch.tensor([[-100] * len(start) + ending])
        means.append(-peer(ids, labels=gold).loss.item())
    assert list(ours["scores"].values()) == pytest.approx(
        torch.tensor(means).softmax(0).tolist(), abs=1e-4
    )


def test_zero_shot_says_what_it_needs(classifier, pretrained):
    with pytest.raises(lmkit.LmkitError, match="entailment"):
        lmkit.load(classifier).predict("A cat.", task="zero-shot", labels="a,b")
    gpt = lmkit.load(pretrained("gpt"))
    for options, said in (
        ({"labels": "a"}, "two or more"),
        ({"labels": "a,b", "template": "."}, "{}"),
    ):
        with pytest.raises(lmkit.LmkitError, match=said):
            gpt.predict("A cat.", task="zero-shot", **options)
    assert len(gpt.predict(["", "A cat. " * 99], task="zero-shot", labels="cat,dog")) == 2


def test_repeated_texts_are_no_negatives():
    torch.manual_seed(0)
    # Rows 0 and 1 share an anchor, and rows 1 and 2 a positive. Row 3's negative is row 0's anchor.
    texts, table = torch.tensor([[0, 1, 7], [0, 2, 8], [3, 2, 9], [4, 5, 0]]), torch.randn(10, 6)
    allowed = [[1, 5, 7, 8, 9], [2, 5, 7, 8, 9], [2, 1, 5, 7, 8, 9, 0], [5, 1, 2, 2, 7, 8, 9, 0]]
    rows = [
        20 * F.cosine_similarity(table[a], table[x])
        for a, x in zip(texts[:, 0], allowed, strict=True)
    ]
    batch = SimpleNamespace(size=4, labels=texts.flatten())
    found = InBatch(InBatchOptions(), lambda *_: table[texts])(None, None, batch)
    torch.testing.assert_close(found["nll_loss"], -sum(row.log_softmax(0)[0] for row in rows))


def test_pairs_with_no_labels_teach_a_search(cli, pretrained):
    pairs = [(f"The {a}.", f"near the {b}") for a, b in zip(ANIMALS, ANIMALS[::-1], strict=True)]
    write_lines("pairs.csv", ["query,document", *map(",".join, pairs * 2)])
    cli(
        "finetune --task embedding --train pairs.csv --valid pairs.csv --max-update 200 --lr 2e-3",
        "--dropout 0 --save-interval 0 --model",
        pretrained("bert"),
    )
    assert logged("checkpoints", "valid")[-1]["loss"] < 0.1
    lines = cli("search --corpus pairs.csv --input pairs.csv --top-k 1").lines
    assert [json.loads(x)["hits"][0]["text"] for x in lines] == [text for _, text in pairs * 2]


def test_the_light_head_is_scikit_learns():
    torch.manual_seed(0)
    labels = torch.arange(60) % 4
    vectors = F.normalize(torch.randn(4, 9)[labels] + torch.randn(60, 9))
    peer = LogisticRegression(C=100, tol=1e-9, max_iter=9999).fit(vectors.double(), labels)
    ours = F.linear(vectors, *logistic_regression(vectors, labels, 4)).softmax(1)
    assert ours.numpy() == pytest.approx(peer.predict_proba(vectors), abs=2e-3)


def test_few_shot_learns_and_resumes(cli, pretrained):
    rows = [f"The {colour} {animal}.,{animal}" for animal in ANIMALS[:4] for colour in COLOURS]
    write_lines("train.csv", ["text,label", *rows[1:]])
    write_lines("new.txt", ["The red cat."])
    command = (
        "finetune --task few-shot --train train.csv --max-update 30 --model",
        pretrained("bert"),
    )
    cli(*command, "--valid train.csv --save-interval 0 --save-dir whole")
    assert logged("whole", "valid")[-1]["accuracy"] == 100
    found = json.loads(cli("predict --model whole --input new.txt --top-k 2").out)
    assert (found["label"], len(found["scores"])) == ("cat", 2)

    cli(*command, "--stop-time-hours 0")
    assert weights_of("checkpoints")["heads.probe.weight"].abs().max() > 1
    cli(*command)
    assert_same_weights("whole", "checkpoints")


def test_more_classes_get_more_updates_but_not_in_a_run_of_the_first_release(cli, pretrained):
    write_lines("train.csv", ["text,label", *(f"The cat.,{n % 10}" for n in range(640))])
    command = "finetune --task classification --train train.csv --stop-time-hours 0 --model"
    assert "500 updates" in cli(command, pretrained("bert")).err
    path = Path("checkpoints/checkpoint_last/training.json")
    state = json.loads(path.read_text())
    path.write_text(
        json.dumps({name: state[name] for name in state.keys() - {"edition", "planned"}})
    )
    for _ in range(2):
        assert "200 updates" in cli(command, pretrained("bert")).err
