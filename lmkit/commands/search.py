"""Find the documents of a corpus that best fit each query."""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.files import claimed
from lmkit.io.ownership import INDEX_FILES, require_replaceable
from lmkit.io.readers.inputs import EncodingOptions, Inputs, ReadOptions
from lmkit.io.readers.lines import STDIN, require_rereadable
from lmkit.io.readers.retrieval import PASSAGES, QUERIES, Text, read_texts
from lmkit.io.readers.tables import ColumnRole
from lmkit.io.readers.windows import in_windows
from lmkit.io.writers.forms import as_json
from lmkit.io.writers.kept import KeptColumns
from lmkit.io.writers.options import StreamOptions
from lmkit.io.writers.output import ResultFile
from lmkit.options import given, option, parse_flags, refuse, resolve
from lmkit.pipeline.loaded_model import LOADING_GROUPS, LoadConfig, open_model
from lmkit.pipeline.retrieval import USUAL_DEPTH, USUAL_HITS, Embedder, Hit, Reranker
from lmkit.pipeline.search_index import Index, Passage, keep_settings, open_index, write_index
from lmkit.progress import log
from lmkit.tasks.common.cut_notices import CutTally, report_cut_tally, tallying_cuts
from lmkit.tasks.finetuning.embedding import EmbeddingOptions

_DOCUMENTS_AT_ONCE, _CHARACTERS_AT_ONCE, _HITS_AT_ONCE = 4096, 1 << 22, 1 << 17


@dataclass(frozen=True)
class RetrievalOptions:
    """Search"""

    corpus: tuple[str, ...] = option(
        (), "The documents: a file's lines or rows, or a folder's files.", path="file"
    )
    index: str | None = option(
        None, "A folder that keeps the corpus' vectors for the next call.", path="file"
    )
    top_k: int = option(USUAL_HITS, "Hits for each query.", minimum=1, maximum=10_000)
    corpus_column: tuple[str, ...] = option((), "The documents' column; several are joined.")
    query_column: str | None = option(None, "The queries' column.")


@dataclass(frozen=True)
class SidePromptOptions:
    """Search"""

    query_prompt: str | None = option(None, "Put before each query. Default: the model's own.")
    document_prompt: str | None = option(None, "The same for each document.")


@dataclass(frozen=True)
class RerankOptions:
    """Reranking"""

    rerank_model: str | None = option(
        None, "A cross-encoder that orders the best hits again.", path="model"
    )
    rerank_depth: int = option(
        USUAL_DEPTH, "Hits that it reads for a query.", minimum=1, maximum=10_000
    )
    rerank_label: str | None = option(None, "For a classifier: the label that means relevant.")


def option_groups() -> list[type]:
    return [
        RetrievalOptions,
        SidePromptOptions,
        RerankOptions,
        StreamOptions,
        EncodingOptions,
        EmbeddingOptions,
        *LOADING_GROUPS,
    ]


@dataclass(frozen=True)
class SearchConfig:
    retrieval: RetrievalOptions
    reranking: RerankOptions
    stream: StreamOptions
    reading: ReadOptions
    loading: LoadConfig


@configurable(option_groups)
def search(**options: Any) -> None:
    """Takes the options of `lmkit search`, and writes to `output` or standard output."""
    flags = parse_flags(options, option_groups(), "search")
    config = resolve(SearchConfig, flags)
    own, reranking, stream = config.retrieval, config.reranking, config.stream
    # An index keeps these as they were given, since the others depend on the model.
    settings = {name: flags[name] for name in given(flags, EmbeddingOptions, SidePromptOptions)}
    if not reranking.rerank_model:
        refuse(given(flags, RerankOptions), "a search without --rerank-model")
    if not (own.corpus or own.index):
        raise LmkitError("name the documents with --corpus, or their vectors with --index")
    if own.corpus_column and not own.corpus:
        log.warning("--corpus-column has no effect without --corpus")
    queries, corpus = (
        Inputs(config.reading, names, answers="ignored", has_documents=True)
        for names in ((stream.input,), own.corpus)
    )
    if own.index:  # It may lie among the documents, and is not one of them.
        stored = {Path(own.index, name).resolve() for name in INDEX_FILES}
        corpus.files = [
            x for x in corpus.files if x.resolve() not in stored or str(x) in own.corpus
        ]
    folders = [*config.loading.paths, *map(Path, filter(None, [own.index, reranking.rerank_model]))]
    with (
        ResultFile(stream, "jsonl", queries.files + corpus.files + folders) as output,
        tempfile.TemporaryDirectory() as scratch,
    ):
        embedder = Embedder(model := open_model(config.loading), settings)
        wanted = {"model": embedder.identity()} if own.index else {}
        depth, reranker = own.top_k, None
        if reranking.rerank_model:
            judge = open_model(replace(config.loading, model=(reranking.rerank_model,)))
            reranker = Reranker(judge, reranking.rerank_label, flags.get("long_texts"))
            depth = max(depth, reranking.rerank_depth)
        folder = Path(own.index or Path(scratch, "index"))
        wanted |= {"corpus": _digest(corpus, own)} if own.corpus and own.index else {}
        index = _current_index(folder, wanted, corpus, own, embedder)

        kept = KeptColumns(stream.keep_column)
        role = ColumnRole("--query-column", own.query_column, QUERIES)
        asked = (
            (each, queries.place, kept.of_latest(queries, each.text))
            for each in read_texts(queries, role)
        )
        most, size = stream.window(queries.files == [STDIN], model.placement)
        limits, count = (min(most, _HITS_AT_ONCE // depth), size), 0
        with tallying_cuts() as cuts:
            for window in in_windows(asked, lambda x: len(x[0].text), *limits):
                # One more, as a query may find itself.
                found = embedder.hits([x[0].text for x in window], index, depth + 1)
                lines = []
                for (query, place, columns), hits in zip(window, found, strict=True):
                    hits = [hit for hit in hits if not _is_itself(query, hit)][:depth]
                    hits = reranker.reordered(query.text, hits) if reranker else hits
                    result = (
                        _id_of(query) | {"hits": [x.shown() for x in hits[: own.top_k]]} | place
                    )
                    lines.append(as_json(kept.beside(result, columns)))
                output.write(lines)
                count += len(lines)
        output.finish()
        log.info(f"answered {count:,} queries from {len(index):,} documents")
        report_cut_tally(cuts)


def _is_itself(query: Text, hit: Hit) -> bool:
    """Queries and documents may be numbered apart, so the text counts too, but for any title."""
    record = hit.passage.record
    is_alike = (
        record["text"] in query.text if query.is_file else record["text"].endswith(query.text)
    )
    return query.id is not None and record.get("id") == query.id and is_alike


def _id_of(text: Text) -> dict[str, Any]:
    return {} if text.id is None else {"id": text.id}


def _current_index(
    folder: Path, wanted: dict[str, str], corpus: Inputs, own: RetrievalOptions, embedder: Embedder
) -> Index:
    """`wanted` has the digests of what it must have been made from."""
    chosen, earlier = embedder.settings.get("long_texts"), None
    wanted = wanted | {"long_texts": chosen or "windows"}
    if index := open_index(folder):
        # An index that has no passages stays as it is, until its corpus changes.
        splits_alike = not own.corpus or not (chosen or index.made_from["long_texts"])
        compared = wanted.keys() - {"long_texts"} if splits_alike else wanted.keys()
        if all(index.made_from[name] == wanted[name] for name in compared):
            if index.settings != embedder.settings:
                keep_settings(folder, embedder.settings)
            return index
        problem = f"{folder} was made with another model, or other settings"
        if not corpus.files:
            raise LmkitError(f"{problem}; pass --corpus to make it again")
        if index.made_from["model"] == wanted["model"]:
            earlier = index
        else:
            log.warning("%s, and is made again", problem)
    elif not corpus.files:
        raise LmkitError(f"--index {folder} is no index; give --corpus and a new folder")
    with claimed(folder, "--index"):
        require_replaceable(folder, "--index", bool(index), "it is no index, so name a new folder")
        for name in INDEX_FILES:
            require_replaceable(folder / name, "--index", True, inputs=corpus.files)
        write_index(folder, _embedded(corpus, own, embedder, earlier), wanted, embedder.settings)
        return Index(folder)


def _digest(corpus: Inputs, own: RetrievalOptions) -> str:
    digest = hashlib.sha256(
        repr((corpus.options.encoding, corpus.options.input_format, own.corpus_column)).encode()
    )
    require_rereadable(corpus.files, "a search with --index")
    for path in corpus.files:
        if not own.corpus_column and (place := corpus.place_in_folder(path)):
            digest.update(os.fsencode(path if own.corpus[1:] else place))
        with path.open("rb") as file:
            digest.update(
                corpus.suffix(path).encode() + hashlib.file_digest(file, "sha256").digest()
            )
    return digest.hexdigest()[:32]


def _embedded(
    corpus: Inputs, own: RetrievalOptions, embedder: Embedder, earlier: Index | None
) -> Iterator[tuple[list[Passage], np.ndarray]]:
    """A passage that the `earlier` index has keeps its vector."""
    documents = read_texts(corpus, ColumnRole("--corpus-column", own.corpus_column, PASSAGES))
    limits, cuts, counts = (_DOCUMENTS_AT_ONCE, _CHARACTERS_AT_ONCE), CutTally(), Counter[bool]()

    def passages() -> Iterator[Passage]:
        done = 0
        for window in in_windows(documents, lambda x: len(x.text), *limits):
            yield from embedder.passages(window, done)
            done += len(window)

    with progress.track("embedding the corpus") as report:
        for batch in in_windows(passages(), lambda x: x.end - x.start, *limits):
            texts = [passage.text for passage in batch]
            rows = earlier.rows_of(texts) if earlier else np.full(len(texts), -1)
            with tallying_cuts() as cut:
                new = iter(embedder.vectors(list(compress(texts, rows < 0)), "document"))
            yield (
                batch,
                np.array([earlier.vectors[x] if earlier and x >= 0 else next(new) for x in rows]),
            )
            counts.update((rows < 0).tolist())
            report(counts.total(), "passages")
            cuts.update(cut)
    if earlier:
        log.info(
            f"updated {own.index}: embedded {counts[True]:,} passages, and kept {counts[False]:,}"
        )
    report_cut_tally(cuts)
