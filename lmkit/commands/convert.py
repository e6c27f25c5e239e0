"""Write any model that `--model` takes as a folder of its own, with LoRA merged."""

import logging
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from lmkit.errors import LmkitError
from lmkit.files import replacing, require_vacant
from lmkit.interop.locate import load_bundle
from lmkit.options import Given, option

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConvertOptions:
    """Output"""

    to: Literal["lmkit"] = option("lmkit", "The format to write.")


def option_groups() -> list[type]:
    return [ConvertOptions]


def convert(
    source: str | PathLike[str] | None = None,
    dest: str | PathLike[str] | None = None,
    **options: Any,
) -> Path:
    """Takes the arguments of `lmkit convert`, and returns the new folder."""
    given = Given(options)
    given.take(ConvertOptions)
    given.finish("convert")
    if not (source and dest):
        raise LmkitError("name the model to read, and then the folder to write")
    require_vacant(Path(dest), "DEST")
    bundle = load_bundle(fspath(source))
    try:
        with replacing(Path(dest)) as folder:
            bundle.save(folder)
    except OSError as error:
        raise LmkitError(f"cannot write {dest}: {error.strerror or error}") from error
    log.info("wrote %s", dest)
    return Path(dest)
