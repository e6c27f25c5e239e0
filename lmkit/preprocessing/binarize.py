"""Tokenises a user's files into a data folder. The result is the same for any number of workers."""

import hashlib
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from secrets import token_hex
from typing import Any

import filelock

from lmkit import __version__, progress
from lmkit.data.store import MANIFEST, Columns, write_manifest, write_split
from lmkit.errors import LmkitError
from lmkit.io.files import explaining_os_errors, hidden_sibling, replacing
from lmkit.io.ownership import PIECES, remove_own
from lmkit.io.readers.corpus import read_corpus
from lmkit.io.readers.datasets import dataset_name
from lmkit.io.readers.inputs import Inputs
from lmkit.io.readers.lines import require_rereadable
from lmkit.io.readers.windows import in_windows
from lmkit.preprocessing.hold_out import Reader, split_readers
from lmkit.preprocessing.overlap import report_overlap
from lmkit.preprocessing.pieces import Pieces, Unit
from lmkit.preprocessing.raw_data import RawData
from lmkit.progress import log
from lmkit.runtime.memory import gc_threshold
from lmkit.tasks.schema import TEXT, Schema, schema_of
from lmkit.tokenization.new_tokens import with_tokens
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.tokenization.vocabulary import VocabularyOptions, train_tokenizer
from lmkit.tokenization.word_cache import with_word_cache

_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 18, 1 << 23
"""In characters."""
_FEWEST_PIECES = 256
_UNIT_BYTES = 1 << 26


def binarize(
    raw: RawData,
    destination: Path,
    reused: Tokenizer | None,
    new: VocabularyOptions,
    processes: int = 1,
    is_shared: bool = False,
) -> None:
    """Write the data folder, whole or not at all. `new` describes any tokenizer to be trained.

    If the work `is_shared`, other processes may be doing it too. Each returns when all is done.
    """
    schema, work = schema_of(raw.task), hidden_sibling(destination.resolve(), "pieces")
    folder = work / _fingerprint(raw, reused, new)
    with (
        explaining_os_errors(f"write {destination}"),
        gc_threshold(),
        _working_in(folder, destination, is_shared),
    ):
        tokenizer = _tokenizer(raw, reused, new, folder)
        size = sum(_bytes_in(path) for inputs in raw.splits.values() for path in inputs.paths)
        piece = min(max(size // _FEWEST_PIECES, _SMALLEST_PIECE), _LARGEST_PIECE)
        processes = min(processes, size // piece) if size else processes
        encode = partial(schema.encode, tokenizer=with_word_cache(tokenizer))
        pieces = Pieces(folder, encode, max(processes, 1))
        splits = {
            name: _units(name, inputs, reads, schema, tokenizer, piece)
            for name, inputs, reads in _readers(raw)
        }
        with progress.track("tokenising") as report:
            pieces.complete(list(chain(*splits.values())), progress.counter(report, 0, "texts"))
        with filelock.FileLock(folder / "joining.lock"):
            if not (destination / MANIFEST).exists():
                for earlier in work.glob("*.done"):
                    earlier.unlink()
                if is_shared:
                    folder.with_suffix(".done").touch()
                _join(raw, splits, pieces, tokenizer, destination)


def _fingerprint(raw: RawData, reused: Tokenizer | None, new: VocabularyOptions) -> str:
    """A digest of all that decides the pieces. Input through a pipe never gets the same one."""
    files = {
        split: [
            (str(x), x.stat().st_size, x.stat().st_mtime_ns) if x.is_file() else token_hex()
            for x in inputs.paths
        ]
        for split, inputs in raw.splits.items()
    }
    reading = [(x.options, len(x.backtranslated), x.is_cleaned) for x in raw.splits.values()]
    known = reused and (reused.fingerprints, reused.markers, len(reused))
    facts = (__version__, files, reading, replace(raw, splits={}), known, new)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _remove_pieces(work: Path) -> None:
    with suppress(OSError):
        remove_own(work, PIECES)


@contextmanager
def _working_in(folder: Path, destination: Path, is_shared: bool) -> Iterator[None]:
    """Clean up pieces. They outlast a signal, a kill or a full disk, but not a faulty input."""
    if any(folder.glob("*.npz")) and not is_shared:
        log.info("continuing from the pieces in %s", folder.parent)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except (OSError, LmkitError) as error:
        # The worker that finishes first takes the pieces away from under the others.
        if not (is_shared and (destination / MANIFEST).exists()):
            if not is_shared and not (isinstance(error, OSError) and any(folder.glob("*.npz"))):
                _remove_pieces(folder.parent)
            raise
    except BaseException:
        if not (is_shared or any(folder.glob("*.npz"))):
            _remove_pieces(folder.parent)
        raise
    is_own = not is_shared or folder.with_suffix(".done").exists()
    if is_shared:
        shutil.rmtree(folder, ignore_errors=True)
    else:
        _remove_pieces(folder.parent)
    if not is_own:
        raise LmkitError(
            f"{destination} was made from other files meanwhile; choose another --destdir"
        )


def was_made_by_others(
    raw: RawData, destination: Path, reused: Tokenizer | None, new: VocabularyOptions
) -> bool:
    """Whether other jobs of an array have done all the work before this one started."""
    mark = (
        hidden_sibling(destination.resolve(), "pieces") / f"{_fingerprint(raw, reused, new)}.done"
    )
    return mark.exists() and (destination / MANIFEST).exists()


def _tokenizer(
    raw: RawData, reused: Tokenizer | None, new: VocabularyOptions, folder: Path
) -> Tokenizer:
    """The reused tokenizer, or a new one that is trained once and shared by all processes."""
    if reused and (raw.stage != 1 or reused.source):
        return with_tokens(reused, raw.new_tokens)
    schema, kept = schema_of(raw.task), folder / "tokenizer"
    with filelock.FileLock(folder / "tokenizer.lock"):
        if not kept.exists():
            tokenizer = reused or train_tokenizer(_training_text(raw, schema), new)
            tokenizer = with_tokens(tokenizer, raw.new_tokens)
            if raw.stage == 1:
                # Nothing is written in this vocabulary, so it loses nothing by one spelling.
                new = replace(new, romanian_letters=new.romanian_letters is not False)
                tokenizer = copy(tokenizer)
                tokenizer.source = train_tokenizer(_training_text(raw, schema, sides=1), new)
            with replacing(kept) as unfinished:
                tokenizer.save(unfinished)
    return Tokenizer.load(kept)


def _training_text(raw: RawData, schema: Schema, sides: int | None = None) -> Iterator[str]:
    if "train" not in raw.splits:
        raise LmkitError("there is no --train text to make a tokenizer from; pass --tokenizer")
    inputs = raw.splits["train"]
    require_rereadable(inputs.paths, "training a tokenizer", "pass --tokenizer")
    # The second reading says what there is to say about the files.
    with progress.quiet(), progress.track("sampling text") as report:
        for count, record in enumerate(schema.read(inputs.with_new_counts())):
            yield from schema.texts(record)[:sides]
            if count % 10_000 == 0:
                report(count, "")


def _readers(raw: RawData) -> Iterator[tuple[str, Inputs, list[Reader]]]:
    """For each split, a reader for each unit. Only a corpus' files can be read apart."""
    for split, inputs in raw.splits.items():
        if split == "train" and raw.valid_fraction:
            for name, read in split_readers(
                inputs, schema_of(raw.task), raw.valid_fraction
            ).items():
                yield name, inputs, [read]
        elif raw.task == TEXT:
            groups = in_windows(inputs.files, _bytes_in, sys.maxsize, _UNIT_BYTES)
            yield split, inputs, [partial(read_corpus, files=files) for files in groups]
        else:
            yield split, inputs, [schema_of(raw.task).read]


def _bytes_in(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _units(
    split: str,
    inputs: Inputs,
    readers: list[Reader],
    schema: Schema,
    tokenizer: Tokenizer,
    size: int,
) -> list[Unit]:
    def read(reader: Reader, summary: dict[str, Any]) -> Iterator[list[Any]]:
        own = inputs.with_new_counts()
        for number, records in enumerate(in_windows(reader(own), schema.size, sys.maxsize, size)):
            if not number:
                _refuse_ids(records, schema, inputs, tokenizer)
            yield records
        summary |= {"counts": own.counts, "layouts": own.layouts}

    return [Unit(f"{split}{number}", partial(read, each)) for number, each in enumerate(readers)]


def _refuse_ids(records: list[Any], schema: Schema, inputs: Inputs, tokenizer: Tokenizer) -> None:
    """Refuse text that is already GPT-2's ids, as fairseq's recipes for RoBERTa and BART make."""
    words = " ".join(text for record in records[:200] for text in schema.texts(record)).split()
    if len(tokenizer) > 50_000 and len(words) > 2 and all(map(str.isdecimal, words)):
        raise LmkitError(f"{inputs} holds token ids; pass the raw text, which lmkit encodes itself")


def _join(
    raw: RawData,
    splits: dict[str, list[Unit]],
    pieces: Pieces,
    tokenizer: Tokenizer,
    destination: Path,
) -> None:
    with replacing(destination) as folder:
        entries = {
            name: _join_split(raw, name, units, pieces, tokenizer, folder)
            for name, units in splits.items()
        }
        if any(inputs.is_cleaned for inputs in raw.splits.values()):
            report_overlap(raw.splits)
        reading = next(iter(raw.splits.values())).options
        dataset = reading.dataset and dataset_name(reading.dataset)
        named = tuple(
            x for x in (*reading.text_column, *reading.source_column) if not x.isdecimal()
        )
        write_manifest(folder, raw.task, tokenizer, entries, dataset, named, raw.languages)
    log.info("wrote %s, with a vocabulary of %s", destination, f"{len(tokenizer):,}")


def _join_split(
    raw: RawData, split: str, units: list[Unit], pieces: Pieces, tokenizer: Tokenizer, folder: Path
) -> dict[str, Any]:
    inputs = raw.splits.get(split) or raw.splits["train"]
    counts, layouts = Counter[str](), Counter[str]()
    tokens = unknown = 0

    def blocks() -> Iterator[Columns]:
        nonlocal tokens, unknown
        for unit in units:
            counts.update(pieces.summary(unit)["counts"])
            layouts.update(pieces.summary(unit)["layouts"])
            for columns in pieces.columns(unit):
                yield columns
                for name in columns.keys() & schema_of(raw.task).token_columns:
                    tokens += len(columns[name].values)
                    ids = (tokenizer.for_sources if name == "source" else tokenizer).ids
                    unknown += int((columns[name].values == ids.get("unk", -1)).sum())

    entry = write_split(folder, split, blocks())
    if raw.task == TEXT:
        found = [f"{n} {'file' if n == 1 else 'files'} as {name}" for name, n in layouts.items()]
        log.info("%s: read %s", inputs, ", ".join(found))
        counts["sentences"] = entry["records"]
    if not tokens:
        dropped = "".join(f"; {n:,} {what}" for what, n in counts.items() if "dropped" in what)
        raise LmkitError(f"{inputs} holds no text for --{split}{dropped}")
    counts = counts or Counter(records=entry["records"])
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    log.info(f"{split}: {listed}; {tokens:,} tokens, {unknown / tokens:.2%} unknown")
    return entry | {"counts": {**counts, "tokens": tokens, "unknown tokens": unknown}}
