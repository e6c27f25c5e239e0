"""Reads the rows of Parquet files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError

_MAGIC = b"PAR1"


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".parquet" or file.read(5) == _MAGIC + b"\x15"
    except OSError:
        return False


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row, with names for the hub's class numbers, from the file's metadata."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise LmkitError(f"{path} is a Parquet file; that needs `pip install pyarrow`") from error
    try:
        with parquet.ParquetFile(path) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
            classes = {name: names for name, each in features.items() if (names := _names(each))}
            for batch in file.iter_batches(256):
                for row in batch.to_pylist():
                    yield row | {name: _named(row[name], names) for name, names in classes.items()}
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, AttributeError) as error:
        raise LmkitError(f"cannot read {path} as Parquet: {error}") from error


def _names(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _names(feature[0])
    return feature.get("names") or (_names(feature["feature"]) if "feature" in feature else [])


def _named(value: Any, names: list[str]) -> Any:
    """Replace class numbers with their names. -1 marks a row without a label."""
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return (names[value] if value >= 0 else None) if isinstance(value, int) else value
