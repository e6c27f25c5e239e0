"""Tensors on disk. Nothing here unpickles an arbitrary object."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from lmkit.errors import LmkitError


class TensorFiles(Mapping[str, Tensor]):
    """The tensors of some safetensors files, each mapped when it is asked for."""

    def __init__(self, *paths: Path) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    self._paths.update(dict.fromkeys(file.keys(), path))
            except (OSError, safetensors.SafetensorError) as error:
                raise LmkitError(f"cannot read the weights in {path}: {error}") from error

    def __getitem__(self, name: str) -> Tensor:
        # A mapping for each tensor, so that its pages go as soon as it has been packed or copied.
        with safetensors.safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # safetensors makes a file that only its owner can read, which locks out a shared project.
    path.touch()
    mode = path.stat().st_mode
    try:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(on_host, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
