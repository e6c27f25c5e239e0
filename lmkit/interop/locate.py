"""Finds whatever `--model` names: a model folder, a save folder or a Hugging Face model."""

import logging
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.files import read_json, whole
from lmkit.interop.hf_files import HfFiles, is_hub_name
from lmkit.interop.hf_import import import_bundle
from lmkit.interop.hf_tokenizer import import_tokenizer
from lmkit.models.bundle import CONFIG, Bundle
from lmkit.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

BEST, LAST = "checkpoint_best", "checkpoint_last"
DEFAULT_SAVE_DIR = "checkpoints"


def _locate(name: str) -> Path | HfFiles:
    """The folder of an lmkit model, or the files of a Hugging Face one."""
    path = Path(name).expanduser()
    if path.name in (BEST, LAST):
        path = whole(path)
    if not path.exists():
        if name == DEFAULT_SAVE_DIR or not is_hub_name(name):
            raise LmkitError(f"the model {name} does not exist; name one with --model")
        return HfFiles(name, local=False)
    if not path.is_dir():
        raise LmkitError(f"{name} is a file; a model is a folder that holds {CONFIG}")
    if not (path / CONFIG).exists():
        for checkpoint in (BEST, LAST):
            if (folder := whole(path / checkpoint)).is_dir():
                log.info("using %s", path / checkpoint)
                return folder
        raise LmkitError(f"{name} holds no model: it has no {CONFIG}, {BEST} or {LAST}")
    return path if "format_version" in read_json(path / CONFIG) else HfFiles(str(path), local=True)


def load_bundle(name: str) -> Bundle:
    found = _locate(name)
    bundle = Bundle.load(found, load_bundle) if isinstance(found, Path) else import_bundle(found)
    bundle.merge_adapters()
    return bundle


def load_tokenizer(name: str) -> Tokenizer:
    """A model's tokenizer or a data folder's, without reading any weights."""
    path = Path(name).expanduser()
    if (path / "tokenizer.json").exists() and not (path / CONFIG).exists():
        return Tokenizer.load(path)
    found = _locate(name)
    return Tokenizer.load(found) if isinstance(found, Path) else import_tokenizer(found)
