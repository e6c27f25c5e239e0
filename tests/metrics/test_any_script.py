"""Scores agree with the reference scorers in any script and any scheme of tags."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import pytrec_eval
import sacrebleu
from seqeval import metrics as seqeval

import lmkit
from tests.support import ROOT, write_lines

EXPORTS = ROOT / "tests/io/readers/exports"


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ((EXPORTS / "chinese.txt").read_text(), "zh"),
        ("今日はとてもいい天気ですね。\nわたしは毎朝コーヒーを飲みます。", "char"),
        ("วันนี้อากาศดีมาก\nฉันไปตลาดตอนเช้า", "char"),
        ("The city of 北京 is large and old.\nIt rains there in July.", "13a"),
    ],
)
def test_bleus_tokenizer_suits_the_script(text, tokenizer):
    golds = text.splitlines()
    outputs = [golds[0][:-3], *golds[1:]]
    write_lines("gold.txt", golds)
    assert lmkit.score(sys="gold.txt", ref="gold.txt")["bleu"] == pytest.approx(100)
    found = lmkit.score(sys=write_lines("out.txt", outputs), ref="gold.txt")
    theirs = sacrebleu.corpus_bleu(outputs, [golds], tokenize=tokenizer).score
    assert (found["bleu"], f"|tok:{tokenizer}|" in found["signature"]) == (
        pytest.approx(theirs),
        True,
    )


def test_a_chinese_answer_is_scored_by_its_characters():
    write_lines(
        "gold.jsonl",
        [json.dumps({"id": "q", "question": "?", "context": "北京大学。", "answer": "北京大学。"})],
    )
    Path("out.json").write_text(json.dumps({"q": "北京"}))
    assert lmkit.score(metric="squad", sys="out.json", ref="gold.jsonl")["f1"] == pytest.approx(
        200 / 3
    )


def test_the_classes_of_a_conll_file_are_its_types_of_entity(cli):
    path = EXPORTS / "bmes.conll"
    classes = lmkit.score(metric="per-class", sys=path, ref=path)["classes"]
    assert {name: x["support"] for name, x in classes.items()} == {"LOC": 2, "ORG": 1, "PER": 1}
    assert lmkit.score(sys=path, ref=path)["f1"] == 100
    assert "entity-f1" in cli.fails("score --metric accuracy --sys", path, "--ref", path)


def spelled(lengths, marks, form):
    """`marks` are those of a first, a middle, a last and a lone word."""
    tags = []
    for kind, length in lengths:
        own = marks[3] if length == 1 else marks[0] + marks[1] * (length - 2) + marks[2]
        tags += [form.format(mark=mark, kind=kind) if kind else "O" for mark in own]
    return tags


@pytest.mark.parametrize("form", ["{mark}-{kind}", "{mark}_{kind}", "{kind}-{mark}"])
@pytest.mark.parametrize("marks", ["BIIB", "IIEE", "BIES", "BILU", "BMES", "BMEW"])
def test_every_scheme_scores_as_seqeval_scores_bio(marks, form):
    rng = random.Random(0)
    golds = [
        [(rng.choice(["", "PER", "LOC"]), rng.randint(1, 4)) for _ in range(5)] for _ in range(20)
    ]
    outputs = [[(rng.choice([kind, kind, "", "PER"]), n) for kind, n in each] for each in golds]
    for name, side in (("gold.txt", golds), ("out.txt", outputs)):
        write_lines(name, ["".join(f"w {tag}\n" for tag in spelled(x, marks, form)) for x in side])
    in_bio = [[spelled(x, "BIIB", "{mark}-{kind}") for x in side] for side in (golds, outputs)]
    found = lmkit.score(metric="entity-f1", sys="out.txt", ref="gold.txt")["f1"]
    assert found == pytest.approx(100 * seqeval.f1_score(*in_bio))


def test_numbered_tags_show_no_entities(cli):
    write_lines("a.jsonl", [json.dumps({"tokens": ["Ada", "ran"], "ner_tags": [1, 0]})])
    assert "numbers" in cli.fails("score --metric entity-f1 --sys a.jsonl --ref a.jsonl")


@pytest.mark.parametrize("dataset", [None, "glue/sts-b"])
def test_the_hubs_unlabelled_rows_are_not_scored(dataset):
    pd.DataFrame({"sentence1": "a", "sentence2": "b", "label": [-1.0] * 3}).to_parquet(
        "test.parquet"
    )
    with pytest.raises(lmkit.LmkitError, match="holds no labels"):
        lmkit.score(
            metric="pearson", sys=write_lines("out.txt", "123"), ref="test.parquet", dataset=dataset
        )


def test_a_query_that_finds_itself_is_left_out_as_in_beir():
    write_lines("hits.jsonl", [json.dumps({"id": "a1", "hits": [{"id": "a1"}, {"id": "a2"}]})])
    write_lines("qrels.tsv", ["query-id\tcorpus-id\tscore", "a1\ta2\t1"])
    assert lmkit.score(sys="hits.jsonl", ref="qrels.tsv")["ndcg@10"] == 100


def test_a_run_in_trecs_form_scores_as_in_trec_eval():
    rng = random.Random(0)
    run = {f"q{q}": {f"d{d}": float(rng.randrange(6)) for d in range(15)} for q in range(5)}
    qrels = {query: {f"d{d}": rng.randrange(3) for d in range(0, 20, 2)} for query in run}
    write_lines("run", [f"{q} Q0 {d} 1 {x} mine" for q in run for d, x in run[q].items()])
    write_lines("qrels", [f"{q} 4.5 {d} {x}" for q in qrels for d, x in qrels[q].items()])
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(run).values()
    assert lmkit.score(sys="run", ref="qrels")["ndcg@10"] == pytest.approx(
        20 * sum(x["ndcg_cut_10"] for x in theirs)
    )
