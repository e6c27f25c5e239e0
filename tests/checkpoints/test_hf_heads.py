"""Fine-tuned Hugging Face models, and what `predict` takes from pre-trained ones."""

import json

import pytest
import torch
import transformers
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

import lmkit
from tests.peers import random_peer
from tests.support import write_lines

NAMES = {"id2label": {0: "zero", 1: "one", 2: "two"}}
CLASSES = {"bert": "Bert", "roberta": "Roberta", "bart": "Bart", "gpt2": "GPT2"}


@pytest.mark.parametrize(
    ("kind", "ids"),
    [
        ("bert", [0, 5, 6, 2, 7, 2]),
        ("roberta", [0, 5, 6, 2, 2, 7, 2]),
        ("bart", [0, 5, 6, 2, 2, 7, 2]),
        ("gpt2", [5, 6, 7]),
    ],
)
def test_classifiers_keep_their_heads_and_label_names(kind, ids, tmp_path):
    peer = random_peer(kind, tmp_path, f"{CLASSES[kind]}ForSequenceClassification", **NAMES)
    segments = {"token_type_ids": torch.tensor([[0, 0, 0, 0, 1, 1]])} if kind == "bert" else {}
    theirs = peer(torch.tensor([ids]), **segments).logits[0].softmax(0).tolist()
    ours = lmkit.load(tmp_path).predict(("w5 w6", "w7"))["scores"]
    assert ours == pytest.approx(dict(zip(["zero", "one", "two"], theirs, strict=True)), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "before"), [("bert", [0, 5, 2]), ("roberta", [0, 5, 2, 2]), ("bart", [0, 5, 2, 2])]
)
def test_answers_are_the_best_span_of_transformers_logits(kind, before, tmp_path):
    peer = random_peer(kind, tmp_path, f"{CLASSES[kind]}ForQuestionAnswering")
    context = list(range(10, 22))
    segments = {"token_type_ids": torch.tensor([[0] * 3 + [1] * 13])} if kind == "bert" else {}
    found = peer(torch.tensor([[*before, *context, 2]]), **segments)
    starts, ends = (
        each[0, len(before) : -1].tolist() for each in (found.start_logits, found.end_logits)
    )
    score, first, last = max((starts[a] + ends[b], a, b) for a in range(12) for b in range(a, 12))
    words = [f"w{number}" for number in context]
    ours = lmkit.load(tmp_path).predict({"question": "w5", "context": " ".join(words)})
    assert (ours["answer"], ours["score"]) == (
        " ".join(words[first : last + 1]),
        pytest.approx(score, abs=1e-4),
    )


@pytest.mark.parametrize("kind", ["bert", "roberta", "bart"])
def test_fill_mask(kind, tmp_path):
    logits = random_peer(kind, tmp_path)(torch.tensor([[0, 5, 4, 6, 2]]))[0][0, 2]
    best = logits.softmax(0)[5:].topk(2)
    ours = lmkit.load(tmp_path).predict("w5 [MASK] w6", task="fill-mask", top_k=2)
    assert ours["text"] == f"w5 w{best.indices[0] + 5} w6"
    assert [each["score"] for each in ours["candidates"][0]] == pytest.approx(
        best.values.tolist(), abs=1e-5
    )


@pytest.mark.parametrize(("kind", "ids"), [("bert", [0, 5, 6, 2]), ("gpt2", [5, 6])])
def test_features_of_any_layers(kind, ids, tmp_path, cli):
    states = random_peer(kind, tmp_path / "model")(
        torch.tensor([ids]), output_hidden_states=True
    ).hidden_states
    ours = json.loads(
        cli(
            "predict --task features --layers -1,0,1 --model model --input",
            write_lines("in", ["w5 w6"]),
        ).out
    )
    assert len(ours["tokens"]) == len(ids)
    expected = torch.cat([states[-1][0], states[0][0], states[1][0]], dim=1)
    torch.testing.assert_close(torch.tensor(ours["features"]), expected, atol=1e-4, rtol=0)


def test_submission_formats(tmp_path, cli):
    random_peer("bert", tmp_path / "labels", "BertForSequenceClassification", **NAMES)
    write_lines("test.tsv", ["index\tsentence", "7\tw5", "9\t"])
    labels = [
        json.loads(line)["label"] for line in cli("predict --model labels --input test.tsv").lines
    ]
    expected = ["index\tprediction", f"7\t{labels[0]}", f"9\t{labels[1]}"]
    assert cli("predict --model labels --input test.tsv --format glue").lines == expected

    random_peer("bert", tmp_path / "spans", "BertForQuestionAnswering")
    paragraph = {"context": "w9", "qas": [{"id": "q1", "question": "w5"}]}
    write_lines("test.json", [json.dumps({"data": [{"paragraphs": [paragraph]}]})])
    assert json.loads(cli("predict --model spans --input test.json --format squad").out) == {
        "q1": "w9"
    }


@pytest.mark.hub
@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_published_sentence_embeddings_on_sts_b(count, hub, real_data, cli):
    lines = (real_data / "glue/STS-B/dev.tsv").read_text("utf-8").splitlines()[: count + 1]
    name = hub("sentence-transformers/all-MiniLM-L6-v2")
    cli("predict --output out --input", write_lines("dev.tsv", lines), "--model", name)
    *_, first, second, gold = zip(*(line.split("\t")[:10] for line in lines[1:]), strict=True)
    peer = SentenceTransformer(name)
    cosines = peer.similarity_pairwise(peer.encode(list(first)), peer.encode(list(second)))
    theirs = 100 * spearmanr(cosines, list(map(float, gold))).statistic
    ours = lmkit.score(metric="spearman", sys="out", ref="dev.tsv")["spearman"]
    assert ours == pytest.approx(theirs, abs=0.05)


@pytest.mark.hub
def test_published_tagger_gives_the_tags_of_transformers(hub):
    name, words = (
        hub("dslim/bert-base-NER"),
        ["Zbigniew", "Okonkwo", "left", "Unilever", "for", "Reykjavik", "."],
    )
    peer = transformers.AutoModelForTokenClassification.from_pretrained(name)
    encoded = transformers.AutoTokenizer.from_pretrained(name)(
        words, is_split_into_words=True, return_tensors="pt"
    )
    best = peer(**encoded).logits[0].argmax(1).tolist()
    theirs = [
        peer.config.id2label[best[encoded.word_ids().index(number)]] for number in range(len(words))
    ]
    assert lmkit.load(name).predict({"words": words})["tags"] == theirs
    assert len(set(theirs)) >= 4
