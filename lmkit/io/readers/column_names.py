"""The names that columns usually have, by what they hold. Earlier names are preferred."""

import unicodedata
from itertools import chain, product

Names = tuple[str, ...]


def any_one_of(names: str) -> tuple[Names, ...]:
    return tuple((name,) for name in names.split())


def bare_name(name: str) -> str:
    return "".join(folded(name).replace("_", " ").replace("-", " ").split())


def folded(text: str) -> str:
    """Case-folded and NFC-normalised text, for comparing spellings."""
    return unicodedata.normalize("NFC", text.casefold())


TEXTS = (
    ("anchor", "positive", "negative"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("#1 String", "#2 String"),
    ("question", "sentence"),
    ("query", "document"),
    ("query", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("text", "text_pair"),
    *any_one_of("text sentence review content document message comment tweet body input"),
)
_PAIRS = [
    *product(("anchor", "query", "question"), ("positive", "pos", "document", "passage")),
    ("question", "answer"),
    ("query", "answer"),
]
MATCHES = (
    *((*pair, third) for pair in _PAIRS for third in ("negative", "neg", "hard_negative")),
    *_PAIRS,
)
"""Texts that belong together, and perhaps a third that does not."""
LABELS = any_one_of(
    "gold_label label labels is_duplicate quality class category sentiment intent topic "
    "score similarity rating value target accept cats"
)
IDS = any_one_of("index idx id")
SOURCES = (
    ("instruction", "input"),
    ("instruction", "context"),
    *any_one_of("source src article document input question prompt dialogue text instruction"),
)
TARGETS = any_one_of(
    "target tgt highlights summary reference output answer answer_paragraph response completion"
)
CONTEXTS = (
    tuple(f"InputSentence{number}" for number in "1234"),
    *any_one_of("sent1 context article passage premise story text"),
)
ANSWERS = any_one_of("label answer AnswerRightEnding answerKey")
PREDICTED = any_one_of("prediction predicted choice")
WRITTEN = any_one_of("prediction hypothesis output")
DOCUMENTS = any_one_of("text content contents document body article sentence")
WORDS, TAGS = any_one_of("words tokens text sentence"), any_one_of("tags ner_tags labels")

_ALL = chain(
    TEXTS, LABELS, IDS, SOURCES, TARGETS, CONTEXTS, ANSWERS, PREDICTED, WRITTEN, WORDS, TAGS
)
_COMMON_LABELS = {"positive", "negative", "accept", "cats", "query"}
KNOWN = {bare_name(name) for names in _ALL for name in names} - _COMMON_LABELS
"""The names that mark a row as a header."""

PLAIN_NAMES = {"text", "sentence", "source"}
"""These are hardly ever a cell of data, or the start of a sentence before a comma."""
