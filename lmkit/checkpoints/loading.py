"""Checkpoint loading: finds what `--model` or DATA names, in any of the three formats."""

from os import PathLike
from pathlib import Path

from lmkit.checkpoints.fairseq.data import FairseqData, is_fairseq_data
from lmkit.checkpoints.fairseq.dictionary import find_dictionary, read_dictionary
from lmkit.checkpoints.fairseq.importing import CHECKPOINTS, import_checkpoint
from lmkit.checkpoints.hf.files import HfFiles, is_hub_name
from lmkit.checkpoints.hf.importing import import_bundle
from lmkit.checkpoints.hf.peft_adapters import ADAPTER_SETTINGS
from lmkit.checkpoints.hf.tokenizer import import_tokenizer
from lmkit.checkpoints.model_folder import BEST, CONFIG, DEFAULT_SAVE_DIR, LAST, open_model_folder
from lmkit.checkpoints.sweep_record import SweepRecord
from lmkit.data.store import MANIFEST, DataFolder
from lmkit.errors import LmkitError
from lmkit.io.files import is_present, read_consistently, read_json
from lmkit.models.bundle import Bundle
from lmkit.models.languages import LanguageOptions
from lmkit.progress import log
from lmkit.runtime.lazy_weights import read_weights
from lmkit.tokenization.tokenizer import Tokenizer

DEFAULT_DATA = "data-bin"


def open_data(name: str | PathLike[str] | None, languages: LanguageOptions) -> DataFolder:
    """A data folder. `languages` choose among fairseq's files; lmkit's hold one direction."""
    path = Path(name or DEFAULT_DATA)
    if (path / MANIFEST).exists() or not is_fairseq_data(path):
        return DataFolder(path)
    return FairseqData(path, languages.source_lang, languages.target_lang)


def _locate(name: str) -> Path | HfFiles:
    """The folder of an lmkit model, a fairseq checkpoint, or the files of a Hugging Face model."""
    path = Path(name).expanduser()
    if path.name in (BEST, LAST) and _is_checkpoint(path):
        return path
    if not path.exists():
        if name == DEFAULT_SAVE_DIR or name.endswith(".pt") or not is_hub_name(name):
            raise LmkitError(f"the model {name} does not exist; name one with --model")
        return HfFiles(name, local=False)
    if not path.is_dir():
        if path.suffix != ".pt":
            raise LmkitError(f"{name} is a file; a model is a folder, or a fairseq .pt file")
        return path
    if sweep := SweepRecord.of(path):
        return _locate(str(sweep.best_run(path)))
    if not (path / CONFIG).exists():
        for checkpoint in (BEST, LAST, *CHECKPOINTS):
            if is_present(found := path / checkpoint):
                log.info("using %s", found)
                return found
        if (path / ADAPTER_SETTINGS).exists():
            raise LmkitError(
                f"{name} holds a PEFT adapter with no model beside it; copy the base model's "
                "files into it, or save what the adapter's merge_and_unload() gives"
            )
        raise LmkitError(f"{name} holds no model: it has no {CONFIG}, {BEST} or {LAST}")
    return path if _is_lmkits(path) else HfFiles(str(path), local=True)


def _is_checkpoint(path: Path) -> bool:
    """Whether the folder is one of lmkit's, even if its run is replacing it at this moment."""
    return is_present(path) and read_consistently(
        path, lambda place: (place / CONFIG).exists() and _is_lmkits(place)
    )


def _is_lmkits(folder: Path) -> bool:
    return "format_version" in read_json(folder / CONFIG)


def load_bundle(name: str, data: DataFolder | None = None) -> Bundle:
    """Loads any model that `--model` takes. fairseq's may leave its dictionary to the `data`."""
    bundle = open_bundle(name, data)
    read_weights(bundle.model)
    return bundle


def open_bundle(name: str, data: DataFolder | None = None) -> Bundle:
    """Like `load_bundle`, but the weights stay in their open files until an engine packs them."""
    return open_with_adapters(name, data).with_adapters_merged()


def open_with_adapters(name: str, data: DataFolder | None = None) -> Bundle:
    """Like `open_bundle`, but any LoRA adapters of lmkit's own stay apart."""
    found = _locate(name)
    if isinstance(found, HfFiles):
        return import_bundle(found)
    if found.is_file():
        return import_checkpoint(found, data.tokenizer if isinstance(data, FairseqData) else None)
    return open_model_folder(found, load_bundle)


def load_tokenizer(name: str) -> Tokenizer:
    """A model's tokenizer, a data folder's, or a fairseq dictionary."""
    path = Path(name).expanduser()
    if path.suffix == ".txt" and path.is_file():
        return read_dictionary(path)
    if path.is_dir() and not (path / CONFIG).exists():
        if (path / "tokenizer.json").exists():
            return Tokenizer.load(path)
        if dictionary := find_dictionary(path, None, None):
            return dictionary
    found = _locate(name)
    if isinstance(found, HfFiles):
        return import_tokenizer(found)
    return (
        open_bundle(name).tokenizer if found.is_file() else read_consistently(found, Tokenizer.load)
    )
