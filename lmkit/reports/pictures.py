"""Saves plots as a file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.files import claimed, explaining_os_errors, replacing_file
from lmkit.io.ownership import require_replaceable

_MAKER = "Drawn by lmkit inspect"
_MAKER_FIELDS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}


def draw_picture(path: Path, panels: list[Callable[[Any], None]], overwrite: bool) -> None:
    """Each panel draws on axes of its own, one below the other.

    Where the format allows, the file names lmkit as its maker, and so may be drawn again.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise LmkitError("--plot needs `pip install matplotlib`") from error
    picture = Figure(figsize=(8, 4.5 * len(panels)), dpi=150, layout="tight")
    for number, draw in enumerate(panels, 1):
        draw(picture.add_subplot(len(panels), 1, number))
    with claimed(path, "--plot"), explaining_os_errors(f"write --plot {path}"):
        kind = path.suffix[1:].lower() or "png"
        if kind not in picture.canvas.get_supported_filetypes():
            raise LmkitError(f"--plot {path} should end in .png, .svg or .pdf")
        is_own = path.is_file() and _MAKER.encode() in path.read_bytes()
        require_replaceable(path, "--plot", overwrite or is_own, "pass --overwrite to replace it")
        field = _MAKER_FIELDS.get(kind)
        with replacing_file(path) as partial:
            picture.savefig(partial, format=kind, metadata={field: _MAKER} if field else None)
