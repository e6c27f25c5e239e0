"""The classification report: scores for each class, confusions, and the most confident errors."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

from lmkit.io.readers.aligned import Aligned
from lmkit.io.readers.results import Row
from lmkit.io.readers.tag_schemes import entities
from lmkit.metrics.base import f_score

_NO_ENTITY, _NO_LABEL = "O", ""
_SCORES = ("precision", "recall", "f1")


class _Case(NamedTuple):
    """One gold class and what was predicted for it, with the input that it came from."""

    gold: str
    predicted: str
    confidence: float | None
    origin: dict[str, Any]


def report_classes(kind: str, aligned: Aligned, errors: int | None) -> dict[str, Any]:
    (outputs,), golds = aligned.systems, [gold for gold, *_ in aligned.references]
    rows = aligned.rows or [(0, {}, {})] * len(golds)
    kinds: dict[str, tuple[Any, str | None]] = {
        "label": (_label_cases, None),
        "labels": (_set_cases, _NO_LABEL),
        "tags": (_entity_cases, _NO_ENTITY),
    }
    cases_of, nothing = kinds[kind]
    cases = [
        case
        for gold, output, row in zip(golds, outputs, rows, strict=True)
        for case in cases_of(gold, output, *row)
    ]
    pairs = Counter(case[:2] for case in cases)
    gold, predicted = Counter(x.gold for x in cases), Counter(x.predicted for x in cases)
    classes = {
        name: {
            "precision": 100 * pairs[name, name] / max(predicted[name], 1),
            "recall": 100 * pairs[name, name] / max(gold[name], 1),
            "f1": 100 * f_score(pairs[name, name], predicted[name], gold[name]),
            "support": gold[name],
        }
        for name in sorted({*gold, *predicted} - {nothing})
    }
    report: dict[str, Any] = {
        f"macro_{x}": fmean([each[x] for each in classes.values()] or [0]) for x in _SCORES
    }
    report["classes"] = classes
    report["confusion"] = [
        {"gold": right, "predicted": found, "count": count}
        for (right, found), count in pairs.most_common()
        if right != found
    ]
    if errors:
        wrong = [case for case in cases if case.gold != case.predicted]
        wrong.sort(key=lambda case: -(case.confidence or 0))
        report["errors"] = [
            {"gold": x.gold, "predicted": x.predicted, "confidence": x.confidence} | x.origin
            for x in wrong[:errors]
        ]
    return report


def _label_cases(gold: str, output: str, number: int, own: Row, given: Row) -> Iterator[_Case]:
    scores = own.get("scores", [own.get("score")])
    listed = list(scores.values()) if isinstance(scores, dict) else scores
    yield _Case(gold, output, _highest(listed), {"row": number, "input": given})


def _set_cases(
    gold: list[str], output: list[str], number: int, own: Row, given: Row
) -> Iterator[_Case]:
    scores = own["scores"] if isinstance(own.get("scores"), dict) else {}
    for label in dict.fromkeys([*gold, *output]):
        score = _highest([scores.get(label)])
        confidence = score if score is None or label in output else 1 - score
        kinds = (label if label in side else _NO_LABEL for side in (gold, output))
        yield _Case(next(kinds), next(kinds), confidence, {"row": number, "input": given})


def _entity_cases(
    gold: list[str], output: list[str], number: int, own: Row, given: Row
) -> Iterator[_Case]:
    """A case for each entity. One with other edges counts twice: as missed, and as made up."""
    right, found = ({(a, b): kind for kind, a, b in entities(tags)} for tags in (gold, output))
    listed = own["entities"] if isinstance(own.get("entities"), list) else []
    scores = [each.get("score") for each in listed if isinstance(each, dict)]
    confidences, words = dict(zip(sorted(found), scores, strict=False)), given.get("words", ())
    for span in sorted({*right, *found}):
        origin = {"row": number, "entity": " ".join(words[slice(*span)]), "input": " ".join(words)}
        kinds = right.get(span, _NO_ENTITY), found.get(span, _NO_ENTITY)
        yield _Case(*kinds, _highest([confidences.get(span)]), origin)


def _highest(scores: Any) -> float | None:
    """The highest score, or None: another program's file may have anything under these names."""
    try:
        return max(map(float, scores))
    except (TypeError, ValueError):
        return None
