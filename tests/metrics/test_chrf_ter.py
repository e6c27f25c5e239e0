"""chrF and TER against sacrebleu's own corpus scores."""

import json
from pathlib import Path

import pytest
import sacrebleu

from tests.support import logged, sentences, write_lines


@pytest.mark.parametrize(("name", "kind"), [("chrf", sacrebleu.CHRF), ("ter", sacrebleu.TER)])
@pytest.mark.parametrize("count", [1, 2])
def test_scores_and_signatures(name, kind, count, cli):
    outputs, references = [*sentences(11), ""], [sentences(12, n + 1) for n in range(count)]
    files = [f"--ref {write_lines(f'{n}.txt', each)}" for n, each in enumerate(references)]
    write_lines("out.txt", outputs)
    found = json.loads(cli("score --json --sys out.txt --metric", name, *files).out)
    expected = (metric := kind()).corpus_score(outputs, references).score
    assert found == {name: pytest.approx(expected), "signature": str(metric.get_signature())}
    both = json.loads(cli("score --json --sys out.txt --metric", f"bleu,{name}", *files).out)
    assert both[f"{name}_signature"] == found["signature"] != both["signature"]


def test_the_best_checkpoint_has_the_lowest_edit_rate(cli):
    for language in ("a", "b"):
        write_lines(f"x.{language}", [text[:12] for text in sentences(8)])
    cli(
        "finetune --trainpref x --validpref x -s a -t b --arch bart-tiny --layers 1 --width 32",
        "--max-update 60 --validate-interval-updates 15 --lr 1e-2 --best-checkpoint-metric ter",
    )
    rates = [line["ter"] for line in logged("checkpoints", "valid")]
    best = json.loads(Path("checkpoints/checkpoint_best/validation.json").read_text())
    assert best["score"] == min(rates) < max(rates)
