"""The files of a Hugging Face model, in a folder or on the hub."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.checkpoints.pickles import unpickle
from lmkit.checkpoints.tensor_files import open_tensors
from lmkit.errors import LmkitError
from lmkit.io.files import read_json
from lmkit.progress import log

_CONFIG = "config.json"


def is_hub_name(name: str) -> bool:
    """Whether it can name a model on the hub. Under a folder that exists, it is a mistyped path."""
    owner, slash, _ = name.partition("/")
    well_formed = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name, re.ASCII)
    return bool(well_formed) and not (slash and Path(owner).exists())


class HfFiles:
    """A Hugging Face model folder or hub repository, whose files are fetched on demand."""

    def __init__(self, name: str, local: bool) -> None:
        self.name, self._local, self._offline = name, local, False
        self._repository, _, self._revision = name.partition("@")
        self._read: dict[str, HfSettings] = {}

    @property
    def origin(self) -> str:
        """For a model on the hub, its name with the commit that all its files come from."""
        return "" if self._local else f"{self._repository}@{self._revision}"

    def find(self, file: str) -> Path | None:
        if self._local:
            return path if (path := Path(self.name, file)).is_file() else None
        if found := self._download(file):
            # The cache keeps a commit's files in a folder of its name. A branch may move on.
            self._revision = found.parents[file.count("/")].name
        return found

    def json(self, file: str) -> dict[str, Any]:
        """The content of a file that a model may do without."""
        return read_json(path) if (path := self.find(file)) else {}

    def settings(self, file: str) -> HfSettings:
        """Like `json`, for a file whose every key has to be accounted for."""
        if file not in self._read:
            self._read[file] = HfSettings(self.json(file))
        return self._read[file]

    def report_unapplied(self) -> None:
        for file, settings in self._read.items():
            if left := "; ".join(settings.unapplied()):
                log.warning(
                    "%s: lmkit does not apply these settings of %s: %s", self.name, file, left
                )

    @cached_property
    def config(self) -> HfSettings:
        if not (config := self.settings(_CONFIG)):
            raise LmkitError(
                f"cannot find the model {self.name}: there is no such folder, "
                "and the Hugging Face hub does not have it or cannot be reached. "
                "A private model needs `hf auth login`"
            )
        return config

    @property
    def architecture(self) -> str:
        """The name of the class that saved it."""
        named = self.config.get("architectures")
        return str(named[0]) if named and isinstance(named, list) else ""

    def _download(self, file: str) -> Path | None:
        """Fetches a file. Its absence may change a model, so a failure must not pass for that."""
        # Imported here, as it takes a while and most runs use a local model.
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        name, revision = self._repository, self._revision or None
        try:
            # A model that is in the cache loads without the network.
            if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(cached)
            if cached:
                return None
            return Path(
                hf_hub_download(name, file, revision=revision, local_files_only=self._offline)
            )
        except errors.GatedRepoError as error:
            raise LmkitError(
                f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from error
        except errors.HFValidationError:
            return None
        except Exception as error:  # Which HTTP library raises depends on the hub's version.
            unreached = isinstance(error, errors.LocalEntryNotFoundError)
            cause = error.__cause__ if unreached else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404 or (file == _CONFIG and status == 401):
                return None
            if status or not unreached:
                advice = " (try `hf auth login`)" * (status == 401)
                raise LmkitError(f"cannot download {file} of {name}{advice}: {cause}") from error
        self._offline = True
        if file != _CONFIG:
            log.warning("the hub is out of reach; going on as if %s had no %s", self.name, file)
        return None

    def weights(
        self, folder: str = "", names: tuple[str, str] = ("model.safetensors", "pytorch_model.bin")
    ) -> Mapping[str, Tensor]:
        """The state dict. `folder` ends with a slash; `names` are of safetensors and a pickle."""
        if paths := self._shards(folder + names[0]):
            return open_tensors(*paths)
        if paths := self._shards(folder + names[1]):
            return {name: tensor for path in paths for name, tensor in _unpickle(path).items()}
        raise LmkitError(f"{self.name} has neither {folder}{names[0]} nor {names[1]}")

    def _shards(self, file: str) -> list[Path]:
        if path := self.find(file):
            return [path]
        paths, places = [], self.json(f"{file}.index.json").get("weight_map", {})
        if not isinstance(places, dict):
            raise LmkitError(f"the {file}.index.json of {self.name} is damaged")
        for shard in sorted(set(map(str, places.values()))):
            if Path(shard).name != shard or not (path := self.find(shard)):
                raise LmkitError(f"{self.name} lacks {shard}, which its {file}.index.json names")
            paths.append(path)
        return paths


def _unpickle(path: Path) -> dict[str, Tensor]:
    tensors = unpickle(path)
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise LmkitError(f"{path} does not hold a table of tensors")
    return {name: tensor.clone() for name, tensor in tensors.items()}
