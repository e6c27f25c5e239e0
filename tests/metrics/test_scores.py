"""Metrics against published figures and against independent libraries."""

import json
import random
import re
import tracemalloc
from pathlib import Path

import pandas
import pytest
import sacrebleu
import scipy.stats
import seqeval.metrics
import sklearn.metrics
import torch
from rouge_score.rouge_scorer import RougeScorer

import lmkit
from lmkit.io.readers.datasets import DATASETS
from lmkit.registry import metrics
from tests.peers import random_peer
from tests.support import sentences, write_lines


def scored(metric, outputs, *references, **options):
    files = [write_lines(f"ref{number}", each) for number, each in enumerate(references)]
    return lmkit.score(metric=metric, sys=write_lines("sys", outputs), ref=files, **options)


@pytest.mark.parametrize(
    ("system", "on_a", "on_both"),
    [("LT22", 26.0071, 40.3486), ("Lan-Bridge", 33.4488, 50.1395), ("PROMT", 32.5068, 49.1755)],
)
def test_published_bleu(system, on_a, on_both, real_data, cli):
    stem = real_data / "scored_outputs/wmt22_de_en/generaltest2022.de-en"
    command = [
        "score",
        "--json",
        "--metric",
        "bleu",
        "--sys",
        f"{stem}.hyp.{system}.en",
        "--ref",
        f"{stem}.ref.A.en",
    ]
    one, two = (json.loads(cli(command + more).out) for more in ([], ["--ref", f"{stem}.ref.B.en"]))
    assert (one["bleu"], two["bleu"]) == pytest.approx((on_a, on_both), abs=1e-4)
    assert two["signature"].startswith("nrefs:2|case:mixed|eff:no|tok:13a|smooth:exp|version:")


@pytest.mark.parametrize(
    ("system", "expected"),
    [("BERT", (86.2062, 92.1956)), ("Match", (67.6348, 76.7556)), ("Logistic", (40.1419, 50.9815))],
)
def test_published_squad(system, expected, real_data, cli):
    (outputs,) = (real_data / "scored_outputs/squad_v1.1").glob(f"{system}*")
    result = cli(
        "score --json --metric squad --sys", outputs, "--ref", real_data / "squad/dev-v1.1.json"
    )
    assert tuple(json.loads(result.out).values()) == pytest.approx(expected, abs=1e-4)
    assert ("no answer for 13 of" in result.err) == (system == "Logistic")


@pytest.mark.parametrize(("system", "expected"), [("elmo", 92.2165), ("flair", 93.0274)])
def test_published_entity_f1(system, expected, real_data):
    folder = real_data / "scored_outputs/conll2003"
    found = lmkit.score(
        metric="entity-f1",
        sys=folder / f"conll2003-{system}-output.conll",
        ref=folder / "conll2003-dataset.conll",
    )
    assert found["f1"] == pytest.approx(expected, abs=1e-4)


def test_published_rouge(real_data):
    lines = (
        (real_data / "scored_outputs/cnn_dm_rouge/realsumm_abs.jsonl")
        .read_text(encoding="utf-8")
        .splitlines()
    )
    rows = [row for row in map(json.loads, lines) if row["system"] == "bart_out.txt"]
    outputs, references = (
        [json.dumps({"text": "\n".join(re.findall(r"<t>(.*?)</t>", row[key]))}) for row in rows]
        for key in ("system_summary", "ref_summ")
    )
    found = scored("rouge", outputs, references, rouge_tokens="ascii")
    assert [found[key] for key in ("rouge1", "rouge2", "rougeLsum")] == pytest.approx(
        [47.07, 22.99, 42.65], abs=0.005
    )


def test_bleu_is_sacrebleus_and_warns_of_tokenised_text(cli):
    outputs, first, second = (sentences(40, seed) for seed in range(3))
    outputs[3] = ""
    assert scored("bleu", outputs, first, second)["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(outputs, [first, second]).score
    )
    write_lines("sys", [text.replace(".", " .") for text in outputs])
    assert "look tokenised" in cli("score --sys sys --ref ref0").err


def test_bleu_normalises_only_when_asked_and_says_so():
    texts = ["Țara își apără toți copiii"], ["tara isi apara toti copiii"]
    assert scored("bleu", *texts)["bleu"] < 20
    found = scored("bleu", *texts, lowercase=True, strip_diacritics=True)
    assert found["bleu"] == pytest.approx(100)
    assert re.search("case:lc.*diacritics:removed", found["signature"])


def test_rouge_is_rouge_scores_on_ascii_and_finds_the_sentences():
    output, gold = (
        [*sentences(2), "It's running_fast, 3.5 times!"],
        [*sentences(2, 1), "He runs fast."],
    )
    theirs = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True).score(
        "\n".join(gold[::-1]), "\n".join(output)
    )
    ours = scored("rouge", [" ".join(output)], [" ".join(gold[::-1])])
    assert {key: ours[key] for key in theirs} == pytest.approx(
        {key: 100 * s.fmeasure for key, s in theirs.items()}
    )
    assert ours["rougeLsum"] > ours["rougeL"]


@pytest.mark.parametrize(
    ("output", "gold"), [("кот спит", "кот ест"), ("猫睡", "猫吃"), ("बिल्ली सोती", "बिल्ली खाती")]
)
def test_rouge_keeps_other_scripts(output, gold):
    assert scored("rouge", [output], [gold])["rouge1"] == 50
    assert scored("rouge", [output], [gold], rouge_tokens="ascii")["rouge1"] == 0


@pytest.mark.parametrize("labels", ["01", "abcd"])
def test_label_metrics_are_scikit_learns(labels):
    rng = random.Random(0)
    gold = rng.choices(labels, k=200)
    outputs = [label if rng.random() < 0.5 else rng.choice(labels) for label in gold]
    found = scored("accuracy,f1,matthews", outputs, gold)
    average = {"pos_label": "1"} if labels == "01" else {"average": "macro"}
    assert found["accuracy"] == pytest.approx(100 * sklearn.metrics.accuracy_score(gold, outputs))
    assert found["f1"] == pytest.approx(100 * sklearn.metrics.f1_score(gold, outputs, **average))
    assert found["matthews"] == pytest.approx(
        100 * sklearn.metrics.matthews_corrcoef(gold, outputs)
    )
    assert scored("matthews", [labels[0]] * 200, gold)["matthews"] == 0


def test_correlations_are_scipys():
    rng = random.Random(0)
    gold = [rng.randint(0, 5) for _ in range(100)]
    outputs = [round(value + rng.gauss(0, 2)) for value in gold]
    found = scored(["pearson", "spearman"], outputs, gold)
    assert found["pearson"] == pytest.approx(100 * scipy.stats.pearsonr(gold, outputs)[0])
    assert found["spearman"] == pytest.approx(100 * scipy.stats.spearmanr(gold, outputs)[0])


@pytest.mark.parametrize("marks", ["BI", "BIES"])
def test_entity_f1_is_seqevals_even_on_ill_formed_tags(marks):
    rng = random.Random(0)
    tags = ["O", "O", *(f"{mark}-{kind}" for mark in marks for kind in ("PER", "LOC"))]
    gold = [rng.choices(tags, k=8) for _ in range(200)]
    outputs = [[tag if rng.random() < 0.8 else rng.choice(tags) for tag in each] for each in gold]
    lines = (
        [json.dumps({"words": ["w"] * 8, "tags": each}) for each in side]
        for side in (outputs, gold)
    )
    found = scored("entity-f1", *lines)
    assert found["f1"] == pytest.approx(100 * seqeval.metrics.f1_score(gold, outputs))
    assert found["recall"] == pytest.approx(100 * seqeval.metrics.recall_score(gold, outputs))


def test_squad_2_rules():
    cases = [
        ([], "", 1, 1),
        ([], "owl", 0, 0),
        (["the owl's nest"], "Owls, nest!", 1, 1),
        (["a b c", "b"], "b d", 0, 2 / 3),
        (["owl"], "", 0, 0),
    ]
    gold = [
        json.dumps({"id": n, "question": "q", "context": "c", "answers": case[0]})
        for n, case in enumerate(cases)
    ]
    found = scored(
        "squad",
        [json.dumps({"id": str(n), "answer": case[1]}) for n, case in enumerate(cases)],
        gold,
    )
    assert list(found.values()) == pytest.approx(
        [20 * sum(case[place] for case in cases) for place in (2, 3)]
    )


def test_unigram_f1_splits_at_punctuation():
    assert scored("unigram-f1", ["I'm a well-read cat"], ["i m well fed"])[
        "unigram_f1"
    ] == pytest.approx(200 * 3 / 9)


def test_bertscore_against_transformers_states(tmp_path):
    peer = random_peer("bert", tmp_path / "model")
    output, gold = (
        torch.nn.functional.normalize(
            peer(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0]
        )
        for ids in ([0, 5, 6, 7, 2], [0, 7, 9, 2])
    )
    precision = sum(max(a @ b for b in gold) for a in output[1:-1]).item() / 3
    recall = sum(max(a @ b for a in output) for b in gold[1:-1]).item() / 2
    found = scored("bertscore", ["w5 w6 w7"], ["w7 w9"], bertscore_model="model", bertscore_layer=1)
    expected = [200 * precision * recall / (precision + recall), 100 * precision, 100 * recall]
    assert list(found.values())[:3] == pytest.approx(expected, abs=1e-3)


def test_paired_test_is_the_sign_test_for_accuracy():
    first, second = ["a"] * 14 + ["b"] * 5 + ["a"] * 30, ["b"] * 14 + ["a"] * 35
    files = [write_lines(name, each) for name, each in (("first", first), ("second", second))]
    found = lmkit.score(metric="accuracy", sys=files, ref=write_lines("ref", ["a"] * 49))
    assert found["accuracy_second"] == pytest.approx(100 * 35 / 49)
    assert found["accuracy_p_value"] == pytest.approx(
        scipy.stats.binomtest(14, 19).pvalue, abs=0.008
    )


def test_glue_score_averages_within_tasks_first(cli):
    Path("out").mkdir()
    for dataset in filter(lambda each: each.submission, DATASETS.values()):
        low, high = (dataset.labels or ("0", "5"))[:2]
        path = Path("glue", dataset.dev_file)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_lines(
            path, ["sentence\tlabel", *(f"a text\t{label}" for label in (low, high, high, low))]
        )
        last = high if dataset.submission in ("MNLI-mm", "MRPC") else low
        write_lines(
            f"out/{dataset.submission}.tsv",
            ["index\tprediction", *(f"0\t{label}" for label in (low, high, high, last))],
        )
    found = json.loads(cli("score --dataset glue --sys out --ref glue --json").out)
    assert found["glue"] == pytest.approx((700 + (100 + 75) / 2 + (75 + 80) / 2) / 9)


def test_the_signature_says_when_the_number_of_references_varies():
    bleu = metrics["bleu"]()
    bleu(["a cat", "a dog"], [["a cat", "the cat"], ["a dog"]])
    assert bleu.notes()["signature"].startswith("nrefs:var|")


def test_rouge_l_is_rouge_scores_on_texts_full_of_ties():
    rng, scorer = random.Random(0), RougeScorer(["rougeL", "rougeLsum"])

    def text():
        return "\n".join(
            " ".join(rng.choices("abcd", k=rng.randint(0, 9))) for _ in range(rng.randint(2, 5))
        )

    for _ in range(300):
        output, golds = text(), [text(), text()]
        ours, theirs = metrics["rouge"]()([output], [golds]), scorer.score_multi(golds, output)
        assert all(ours[key] == pytest.approx(100 * theirs[key].fmeasure) for key in theirs)


def test_rouge_holds_a_long_line_in_little_memory_and_refuses_a_longer_one(cli):
    write_lines("long", [" ".join(sentences(900))])
    lmkit.score(metric="rouge", sys=write_lines("short", ["a"]), ref="short")
    tracemalloc.start()
    assert lmkit.score(metric="rouge", sys="long", ref="long")["rougeL"] == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 << 20
    write_lines("longer", [" ".join(sentences(9000))])
    assert "at most 20,000 words" in cli.fails("score --metric rouge --sys longer --ref short")


@pytest.mark.parametrize("gold", ["1100", "aabc"])
def test_a_systems_f1_does_not_depend_on_the_other_system(gold):
    first, second = [gold[0], *gold[-1] * 3], [*gold[:3], "stray"]
    both = [write_lines("first", first), write_lines("second", second)]
    average = {"pos_label": "1"} if "1" in gold else {"average": "macro"}
    expected = 100 * sklearn.metrics.f1_score(list(gold), first, **average)
    found = lmkit.score(metric="f1", sys=both, ref=write_lines("gold", gold), trials=5)
    assert found["f1"] == pytest.approx(expected)


def test_answers_in_a_second_reference_add_to_the_first():
    def reference(answer):
        row = {"id": "1", "question": "Who?", "context": "Ann or Bob", "answer": answer}
        return write_lines(f"{answer}.jsonl", [json.dumps(row)])

    answers = write_lines("sys.jsonl", ['{"id": "1", "answer": "Ann"}'])
    found = lmkit.score(metric="squad", sys=answers, ref=[reference("Ann"), reference("Bob")])
    assert found["exact_match"] == 100


def test_judgements_are_merged_and_can_be_in_parquet():
    pandas.DataFrame([{"query-id": "0", "corpus-id": "0", "score": 1}]).to_parquet("a.parquet")
    hits = write_lines("hits.jsonl", ['{"hits": [{"index": 0}]}'])
    judgements = ["a.parquet", write_lines("b.txt", ["0 0 1 1"])]
    assert lmkit.score(metric="retrieval", sys=hits, ref=judgements)["recall@100"] == 50


def test_multiple_choice_references_can_come_through_a_pipe(cli, monkeypatch):
    rows = write_lines("gold", ["context,choice0,choice1,label", "Hm?,a,b,1", "Eh?,a,b,0"])
    chosen = write_lines("sys.jsonl", ['{"choice": 1}'] * 2)
    with Path(rows).open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        printed = cli("score --metric accuracy --json --ref - --sys", chosen).out
    assert json.loads(printed)["accuracy"] == 50


def test_a_label_is_right_if_any_reference_has_it():
    assert scored("accuracy", "abbb", "aaaa", "abba")["accuracy"] == 75
