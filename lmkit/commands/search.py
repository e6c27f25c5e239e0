"""Find the documents of a corpus that best fit each query."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkit import progress
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.ownership import INDEX_FILES
from lmkit.io.readers.candidates import read_candidates, roles_of
from lmkit.io.readers.inputs import EncodingOptions, Inputs, ReadOptions
from lmkit.io.readers.lines import STDIN
from lmkit.io.readers.retrieval import QUERIES, Text, read_texts
from lmkit.io.readers.tables import ColumnRole, Table
from lmkit.io.readers.windows import in_windows
from lmkit.io.writers.forms import Record, as_json
from lmkit.io.writers.kept import KeptColumns
from lmkit.io.writers.options import StreamOptions
from lmkit.io.writers.output import ResultFile
from lmkit.options import given, option, parse_flags, refuse, resolve
from lmkit.pipeline.indexing import corpus_digest, current_index
from lmkit.pipeline.loaded_model import LOADING_GROUPS, LoadConfig, open_model
from lmkit.pipeline.mining import Miner
from lmkit.pipeline.retrieval import USUAL_DEPTH, USUAL_HITS, Embedder, Hit, Reranker
from lmkit.pipeline.search_index import Index
from lmkit.progress import log
from lmkit.runtime.devices import Placement
from lmkit.tasks.common.cut_notices import report_cut_tally, tallying_cuts
from lmkit.tasks.finetuning.embedding import EmbeddingOptions

_HITS_AT_ONCE = 1 << 17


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


@dataclass(frozen=True)
class MiningOptions:
    """Hard negatives"""

    mine_negatives: int | None = option(
        None,
        "For pairs of a query and its document, write so many hard negatives, as `finetune` reads "
        "them. With no --corpus or --index, they come from the pairs' own documents.",
        minimum=1,
        maximum=1000,
    )
    positive_column: str | None = option(None, "The column of each query's own document.")


def option_groups() -> list[type]:
    return [
        RetrievalOptions,
        SidePromptOptions,
        RerankOptions,
        MiningOptions,
        StreamOptions,
        EncodingOptions,
        EmbeddingOptions,
        *LOADING_GROUPS,
    ]


@dataclass(frozen=True)
class SearchConfig:
    retrieval: RetrievalOptions
    reranking: RerankOptions
    mining: MiningOptions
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
    if is_mining := bool(config.mining.mine_negatives):
        refuse({"top_k"} & flags.keys(), "--mine-negatives")
    else:
        refuse(given(flags, MiningOptions), "a search without --mine-negatives")
    if not (own.corpus or own.index or is_mining):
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
        reranker, pairs = None, _pairs(queries, config) if is_mining else []
        if is_mining and not (own.corpus or own.index):
            documents = dict.fromkeys(positive for (_, positive), _ in pairs)
            corpus = Inputs(ReadOptions(), rows=[{"text": each} for each in documents])
        if reranking.rerank_model:
            judge = open_model(replace(config.loading, model=(reranking.rerank_model,)))
            reranker = Reranker(judge, reranking.rerank_label, flags.get("long_texts"))
        folder = Path(own.index or Path(scratch, "index"))
        wanted |= (
            {"corpus": corpus_digest(corpus, own.corpus_column)} if own.corpus and own.index else {}
        )
        named = model.name if "model" in flags else None
        index = current_index(folder, wanted, corpus, own.corpus_column, embedder, named)

        with tallying_cuts() as cuts:
            if is_mining:
                miner = Miner([pair for pair, _ in pairs], embedder, index, reranker)
                results = _mined(pairs, miner, config)
            else:
                results = _answered(queries, embedder, index, reranker, config, model.placement)
            count = 0
            for window in results:
                output.write(list(map(as_json, window)))
                count += len(window)
        output.finish()
        log.info(f"answered {count:,} queries from {len(index):,} documents")
        report_cut_tally(cuts)


def _answered(
    queries: Inputs,
    embedder: Embedder,
    index: Index,
    reranker: Reranker | None,
    config: SearchConfig,
    placement: Placement,
) -> Iterator[list[Record]]:
    own, kept = config.retrieval, KeptColumns(config.stream.keep_column)
    depth = max(own.top_k, config.reranking.rerank_depth) if reranker else own.top_k
    asked = (
        (each, queries.place, kept.of_latest(queries, each.text))
        for each in read_texts(queries, ColumnRole("--query-column", own.query_column, QUERIES))
    )
    most, size = config.stream.window(queries.files == [STDIN], placement)
    for window in in_windows(
        asked, lambda x: len(x[0].text), min(most, _HITS_AT_ONCE // depth), size
    ):
        # One more, as a query may find itself.
        found, results = embedder.hits([x[0].text for x in window], index, depth + 1), []
        for (query, place, columns), hits in zip(window, found, strict=True):
            hits = [hit for hit in hits if not _is_itself(query, hit)][:depth]
            hits = reranker.reordered(query.text, hits) if reranker else hits
            result = _id_of(query) | {"hits": [x.shown() for x in hits[: own.top_k]]} | place
            results.append(kept.beside(result, columns))
        yield results


def _pairs(inputs: Inputs, config: SearchConfig) -> list[tuple[tuple[str, str], Record]]:
    """Each query with each of its positives, and the columns to keep."""
    chosen = config.retrieval.query_column, config.mining.positive_column
    roles = roles_of(*chosen, ("--query-column", "--positive-column"))
    kept = KeptColumns(config.stream.keep_column)
    pairs = [
        ((row.query, positive), kept.of_latest(inputs, row.query))
        for path in inputs.files
        for row in read_candidates(Table(path, inputs), inputs, *roles, ())
        for positive in row.positives
    ]
    for what, count in inputs.counts.items():
        log.warning("%s: %d %s", inputs, count, what)
    if not pairs:
        raise LmkitError(f"{inputs} holds no pairs of a query and its document")
    return pairs


def _mined(
    pairs: list[tuple[tuple[str, str], Record]], miner: Miner, config: SearchConfig
) -> Iterator[list[Record]]:
    count, kept, short = config.mining.mine_negatives or 0, KeptColumns(()), 0
    depth = max(config.reranking.rerank_depth, 2 * count)
    with progress.track("mining", len(pairs)) as report:
        for start in range(0, len(pairs), size := _HITS_AT_ONCE // depth):
            own, columns = zip(*pairs[start : start + size], strict=True)
            found = list(miner.negatives([*own], count, depth))
            short += sum(len(each) < count for each in found)
            yield [
                kept.beside({"query": query, "positive": positive, "negatives": negatives}, others)
                for (query, positive), negatives, others in zip(own, found, columns, strict=True)
            ]
            report(start + len(own), "")
    log.info(f"passed over {miner.passed_over:,} hits that may answer their query too")
    if short:
        log.warning(
            f"{short:,} pairs have fewer than {count} negatives; a larger --corpus has more"
        )


def _is_itself(query: Text, hit: Hit) -> bool:
    """Queries and documents may be numbered apart, so the text counts too, but for any title."""
    record = hit.passage.record
    is_alike = (
        record["text"] in query.text if query.is_file else record["text"].endswith(query.text)
    )
    return query.id is not None and record.get("id") == query.id and is_alike


def _id_of(text: Text) -> dict[str, Any]:
    return {} if text.id is None else {"id": text.id}
