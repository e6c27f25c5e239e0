"""What `--dataset` knows of public data sets, beyond what their files say themselves."""

from dataclasses import dataclass, replace

from lmkit.errors import unknown


@dataclass(frozen=True)
class Dataset:
    """A public data set's task, metrics, labels and quirks of format."""

    task: str
    metrics: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    synonyms: tuple[str, ...] = ()
    """For each label, what the hub calls it: its name, or its number where it is named here."""
    symmetric: bool = False
    """The order of a pair means nothing."""
    columns: tuple[str, ...] = ()
    """Names for a file that has this many columns and no header."""
    ragged: bool = False
    """Rows may be longer than the header. The last cell still belongs to the last name."""
    submission: str = ""
    """GLUE's name for its predictions."""
    dev_file: str = ""
    """Where GLUE's download keeps its validation set."""
    languages: tuple[str, ...] = ()
    """Of the sources and the targets, which the hub names their columns after."""
    subset: str = ""
    """If its files hold other sets too, what their column `subset` calls this one."""
    wrapped: bool = False
    """Its documents have line breaks within paragraphs."""
    numbered_tags: tuple[str, ...] = ()
    """The tags that the hub's numbers stand for."""

    def own_label(self, label: str) -> str:
        """The label in this set's spelling. The hub's -1 is no label."""
        if label.casefold() in self.synonyms:
            return self.labels[self.synonyms.index(label.casefold())]
        if label.casefold() in self.labels:
            return label.casefold()
        return "" if self.task and label == "-1" else label

    def metrics_for(self, task: str) -> tuple[str, ...]:
        """The metrics for validation. A tagger's follow its tags, and generating is too slow."""
        return self.metrics if task == self.task and task not in ("seq2seq", "tagging") else ()


NO_CONSENSUS = "-"
"""The label of the rows of SNLI and MNLI that are left out of training and scoring."""

_BINARY = ("0", "1")
_ENTAILMENT = ("entailment", "not_entailment")
_NLI = ("contradiction", "entailment", "neutral")
_NLI_NUMBERS = ("2", "0", "1")
_NLI_SET = Dataset("classification", ("accuracy",), _NLI, _NLI_NUMBERS)
_PAIR = ("sentence1", "sentence2", "label")
_CONLL_TAGS = ("O", *(f"{x}-{kind}" for kind in ("PER", "ORG", "LOC", "MISC") for x in "BI"))
XNLI_LANGUAGES = "en fr es de el bg ru tr ar vi th zh hi sw ur".split()  # noqa: SIM905


def _glue(name: str, folder: str = "", file: str = "dev.tsv", **facts: object) -> Dataset:
    usual = {"task": "classification", "metrics": ("accuracy",), "labels": _BINARY}
    return Dataset(**usual | facts, submission=name, dev_file=f"{folder or name}/{file}")  # type: ignore[arg-type]


DATASETS = {
    "glue/cola": _glue(
        "CoLA",
        metrics=("matthews", "accuracy"),
        synonyms=("unacceptable", "acceptable"),
        columns=("origin", "label", "mark", "sentence"),
    ),
    "glue/sst-2": _glue("SST-2", synonyms=("negative", "positive")),
    "glue/mrpc": _glue(
        "MRPC",
        metrics=("accuracy", "f1"),
        synonyms=("not_equivalent", "equivalent"),
        symmetric=True,
    ),
    "glue/sts-b": _glue(
        "STS-B", task="regression", metrics=("pearson", "spearman"), labels=(), symmetric=True
    ),
    "glue/qqp": _glue(
        "QQP", metrics=("accuracy", "f1"), synonyms=("not_duplicate", "duplicate"), symmetric=True
    ),
    "glue/mnli": _glue(
        "MNLI-m", "MNLI", "dev_matched.tsv", labels=_NLI, synonyms=_NLI_NUMBERS, ragged=True
    ),
    "glue/mnli-mm": _glue(
        "MNLI-mm", "MNLI", "dev_mismatched.tsv", labels=_NLI, synonyms=_NLI_NUMBERS, ragged=True
    ),
    "glue/qnli": _glue("QNLI", labels=_ENTAILMENT, synonyms=_BINARY),
    "glue/rte": _glue("RTE", labels=_ENTAILMENT, synonyms=_BINARY),
    "glue/wnli": _glue("WNLI", synonyms=_ENTAILMENT[::-1]),
    "glue/ax": _NLI_SET,
    **{f"xnli/{language}": _NLI_SET for language in XNLI_LANGUAGES},
    "snli": replace(_NLI_SET, columns=_PAIR, ragged=True),
    "scitail": Dataset("classification", ("accuracy",), ("entails", "neutral"), columns=_PAIR),
    **dict.fromkeys(
        ["swag", "race", "race/middle", "race/high", "story-cloze", "dpr"],
        Dataset("multiple-choice", ("accuracy",)),
    ),
    **dict.fromkeys(["squad", "squad-2"], Dataset("span-qa", ("squad",))),
    "triviaqa": Dataset("span-qa", ("squad",), subset="TriviaQA-web"),
    "conll2003": Dataset("tagging", ("entity-f1",), numbered_tags=_CONLL_TAGS),
    "cnn-dm": Dataset("seq2seq", ("rouge",), columns=("article", "highlights")),
    "xsum": Dataset("seq2seq", ("rouge",), columns=("document", "summary")),
    "eli5": Dataset("seq2seq", ("rouge",), columns=("question", "answer")),
    "convai2": Dataset("seq2seq", ("unigram-f1",)),
    "wmt16-ro-en": Dataset("translation", ("bleu",), languages=("ro", "en")),
    **dict.fromkeys(["wikipedia", "openwebtext", "cc-news", "wikitext-103"], Dataset("text")),
    "pg19": Dataset("text", wrapped=True),
}
_ALIASES = {"cnndailymail": "cnn-dm", "conll": "conll2003", "gluemnlim": "glue/mnli"}
_ALIASES |= dict.fromkeys(["squad1", "squad11", "squadv1", "squadv11"], "squad")
_ALIASES |= dict.fromkeys(["squad20", "squadv2", "squadv20"], "squad-2")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def dataset_name(given: str) -> str:
    """A set's canonical name. `given` may differ in case and punctuation, and lack `glue/`."""
    known = {_letters(name): name for name in DATASETS} | _ALIASES
    if name := known.get(_letters(given)) or known.get(f"glue{_letters(given)}"):
        return name
    raise unknown("--dataset", given, DATASETS)


def dataset_of(name: str | None) -> Dataset:
    return DATASETS[dataset_name(name)] if name else Dataset("")
