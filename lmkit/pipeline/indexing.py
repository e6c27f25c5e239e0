"""Makes a search index from a corpus, or brings one up to date."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from lmkit import progress
from lmkit.checkpoints.model_folder import DEFAULT_SAVE_DIR
from lmkit.errors import LmkitError
from lmkit.io.files import claimed
from lmkit.io.ownership import INDEX_FILES, require_replaceable
from lmkit.io.readers.column_names import Names
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import require_rereadable
from lmkit.io.readers.retrieval import PASSAGES, read_texts
from lmkit.io.readers.tables import ColumnRole
from lmkit.io.readers.windows import in_windows
from lmkit.pipeline.retrieval import Embedder
from lmkit.pipeline.search_index import Index, Passage, keep_settings, open_index, write_index
from lmkit.progress import log
from lmkit.tasks.common.cut_notices import CutTally, report_cut_tally, tallying_cuts

_DOCUMENTS_AT_ONCE, _CHARACTERS_AT_ONCE = 4096, 1 << 22


def current_index(
    folder: Path,
    wanted: dict[str, str],
    corpus: Inputs,
    columns: Names,
    embedder: Embedder,
    model_name: str | None,
) -> Index:
    """`wanted` has the digests of what it must have been made from.

    `model_name` is the user's --model. The default one never replaces another model's index.
    """
    chosen, earlier = embedder.settings.get("long_texts"), None
    wanted = wanted | {"long_texts": chosen or "windows"}
    if index := open_index(folder):
        # An index that has no passages stays as it is, until its corpus changes.
        splits_alike = not corpus.names or not (chosen or index.made_from["long_texts"])
        compared = wanted.keys() - {"long_texts"} if splits_alike else wanted.keys()
        if all(index.made_from[name] == wanted[name] for name in compared):
            if index.settings != embedder.settings:
                keep_settings(folder, embedder.settings)
            return index
        problem = f"{folder} was made with another model, or other settings"
        has_its_model = index.made_from["model"] == wanted["model"]
        if not (has_its_model or model_name or index.model_name == DEFAULT_SAVE_DIR):
            raise LmkitError(f"{problem}; pass --model {index.model_name or 'to name the model'}")
        if not corpus.files:
            maker = f"Its --model was {index.model_name}. " * bool(index.model_name)
            raise LmkitError(f"{problem}. {maker}To use these ones, pass --corpus to make it again")
        if has_its_model:
            earlier = index
        else:
            log.warning("%s, and is made again", problem)
    elif not corpus.files:
        raise LmkitError(f"--index {folder} is no index; give --corpus and a new folder")
    with claimed(folder, "--index"):
        require_replaceable(folder, "--index", bool(index), "it is no index, so name a new folder")
        for name in INDEX_FILES:
            require_replaceable(folder / name, "--index", True, inputs=corpus.files)
        made_from = wanted | {"model_name": model_name or DEFAULT_SAVE_DIR}
        write_index(
            folder, _embedded(corpus, columns, embedder, earlier), made_from, embedder.settings
        )
        return Index(folder)


def corpus_digest(corpus: Inputs, columns: Names) -> str:
    digest = hashlib.sha256(
        repr((corpus.options.encoding, corpus.options.input_format, columns)).encode()
    )
    require_rereadable(corpus.files, "a search with --index")
    for path in corpus.files:
        if not columns and (place := corpus.place_in_folder(path)):
            digest.update(os.fsencode(path if corpus.names[1:] else place))
        with path.open("rb") as file:
            digest.update(
                corpus.suffix(path).encode() + hashlib.file_digest(file, "sha256").digest()
            )
    return digest.hexdigest()[:32]


def _embedded(
    corpus: Inputs, columns: Names, embedder: Embedder, earlier: Index | None
) -> Iterator[tuple[list[Passage], np.ndarray]]:
    """A passage that the `earlier` index has keeps its vector."""
    documents = read_texts(corpus, ColumnRole("--corpus-column", columns, PASSAGES))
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
            f"updated {earlier.folder}: embedded {counts[True]:,} passages, "
            f"and kept {counts[False]:,}"
        )
    report_cut_tally(cuts)
