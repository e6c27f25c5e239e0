"""How a task's files become the columns of a data folder."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from lmkit.data.store import Columns, Ragged, token_dtype
from lmkit.io.readers.corpus import read_corpus, sentences_in
from lmkit.io.readers.inputs import Inputs
from lmkit.registry import tasks
from lmkit.tokenization.tokenizer import Tokenizer

TEXT = "text"
"""The name of a corpus in `preprocess --task`."""


class Schema:
    """How users' files become records, and records become columns. Tasks may share one."""

    read_options: ClassVar[tuple[str, ...]]
    """The reading options that it uses, besides the encoding."""
    token_columns: ClassVar[tuple[str, ...]]

    def read(self, inputs: Inputs) -> Iterator[Any]:
        """A record for each example. `Table` in io/readers/tables.py reads any kind of table."""
        raise NotImplementedError

    def texts(self, record: Any) -> tuple[str, ...]:
        """The text that a tokenizer learns from."""
        raise NotImplementedError

    def size(self, record: Any) -> int:
        return sum(map(len, self.texts(record))) + 1

    def encode(self, records: list[Any], tokenizer: Tokenizer) -> Columns:
        """Named columns with a row for each record: arrays, or from `token_column`."""
        raise NotImplementedError

    def encode_inputs(self, records: list[Any], tokenizer: Tokenizer) -> Columns:
        """`encode` for a prediction's inputs, with a notice if any spells out a special token."""
        tokenizer.warn_of_special_tokens(text for each in records for text in self.texts(each))
        return self.encode(records, tokenizer)

    def characters_read(self, records: list[Any]) -> int:
        """What predicting for these would tokenise or read, counting each use. Servers limit it."""
        return sum(map(self.size, records))

    def row_of(self, parts: list[Any]) -> dict[str, Any] | None:
        """The row that a tuple stands for in Python."""
        return dict(zip(("text1", "text2"), parts, strict=True)) if len(parts) == 2 else None

    def shared_texts(self, record: Any) -> tuple[str, ...]:
        """`--valid-fraction` keeps records that share one of these on the same side."""
        return tuple(filter(None, self.texts(record))) or ("",)

    def labels_of(self, record: Any) -> tuple[str, ...]:
        """`--valid-fraction` takes its share of each."""
        return ()

    def can_start_window(self, record: Any) -> bool:
        """Whether `predict` may handle this record apart from those before it."""
        return True


def token_column(texts: list[str], tokenizer: Tokenizer) -> Ragged:
    return Ragged.of(tokenizer.encode(texts), token_dtype(tokenizer))


class CorpusSchema(Schema):
    read_options = ("dataset", "layout", "text_column", "header")
    token_columns = ("text",)
    read = staticmethod(read_corpus)

    def texts(self, record: tuple[str, bool]) -> tuple[str, ...]:
        return tuple(sentence for sentence, _ in sentences_in([record]))

    def size(self, record: tuple[str, bool]) -> int:
        return len(record[0]) + 1

    def encode(self, records: list[tuple[str, bool]], tokenizer: Tokenizer) -> Columns:
        sentences, opens = zip(*sentences_in(records), strict=True)
        return {"text": token_column(list(sentences), tokenizer), "opens_document": np.array(opens)}


def schema_of(task: str) -> Schema:
    """How a task's files are read and stored."""
    return CorpusSchema() if task == TEXT else tasks[task].schema
