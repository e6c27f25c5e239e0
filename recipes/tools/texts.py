"""Writes the baselines' outputs, and the inputs that a paper derives from a data set."""

from collections.abc import Iterable
from pathlib import Path
from statistics import mode

import lmkit

_THRESHOLD_EXAMPLES = 2000


def _write(output: str, lines: Iterable[str]) -> None:
    Path(output).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def _sentences(part: slice, source: str, output: str) -> None:
    from lmkit.io.readers.inputs import Inputs, ReadOptions
    from lmkit.io.readers.lines import on_one_line
    from lmkit.io.readers.pairs import read_side
    from lmkit.text.sentences import split_sentences

    inputs = Inputs(ReadOptions(), (source,), answers="ignored")
    texts = map(on_one_line, read_side(inputs, targets=False))
    _write(output, ("".join(split_sentences(text)[part]).strip() for text in texts))


def lead(count: str, source: str, output: str) -> None:
    """Each text's first sentences."""
    _sentences(slice(int(count)), source, output)


def rest(source: str, output: str) -> None:
    """Each text without its first sentence."""
    _sentences(slice(1, None), source, output)


def split_fifths(table: str, train: str, valid: str) -> None:
    """Holds out every fifth line of a file that has a header."""
    header, *rows = Path(table).read_bytes().removesuffix(b"\n").split(b"\n")
    for output, is_held in ((train, False), (valid, True)):
        own = [row for number, row in enumerate(rows, 2) if (number % 5 == 0) == is_held]
        Path(output).write_bytes(b"\n".join([header, *own, b""]))


def _labelled(dataset: str, source: str, answers: str = "needed") -> list:
    from lmkit.io.readers.inputs import Inputs, ReadOptions
    from lmkit.io.readers.labelled import read_labelled

    return list(read_labelled(Inputs(ReadOptions(dataset=dataset), (source,), answers=answers)))


def majority(dataset: str, train: str, test: str, output: str) -> None:
    """A submission to GLUE that always gives the training set's most frequent label."""
    label = mode(each.label for each in _labelled(dataset, train))
    rows = (f"{each.id}\t{label}" for each in _labelled(dataset, test, "ignored"))
    _write(output, ["index\tprediction", *rows])


def acceptability(model: str, train: str, test: str, output: str) -> None:
    """Calls a sentence of CoLA acceptable if its tokens' mean log-probability is high enough.

    The threshold has the best Matthews correlation on an even sample of the training set.
    """
    import numpy as np

    sample = _labelled("glue/cola", train)
    sample = sample[:: max(len(sample) // _THRESHOLD_EXAMPLES, 1)]
    _write(output, (each.texts[0] for each in [*sample, *_labelled("glue/cola", test)]))
    lines = lmkit.score(model=model, input=output, input_format="lines", per_line=True)["lines"]
    means = np.array([line["log_prob"] / max(line["tokens"], 1) for line in lines])
    known, gold = means[: len(sample)], np.array([each.label == "1" for each in sample])
    # Between two lists of yes and no, Matthews' correlation is Pearson's.
    threshold = max(np.unique(known)[1:], key=lambda x: np.corrcoef(known >= x, gold)[0, 1])
    _write(output, (str(int(mean >= threshold)) for mean in means[len(sample) :]))
