"""Fetches the files that `hf://datasets/OWNER/NAME[@REVISION]/PATH` names, into the hub's cache."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote

from lmkit.errors import LmkitError
from lmkit.io.files import read_json, write_json

_REVISION = r"refs/(?:convert/\w+|pr/\d+)|[^/]+"
_ADDRESS = re.compile(rf"hf://datasets/([\w.-]+/[\w.-]+)(?:@({_REVISION}))?/(.*[^/])/?", re.ASCII)
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\b[^/]*")


def is_on_hub(name: str) -> bool:
    return name.startswith("hf://")


def fetch(address: str, endings: tuple[str, ...] = ("", "/*")) -> list[Path]:
    """Download and list the files. PATH may have wildcards, and is tried with each ending."""
    # Imported here, as it takes a while and most runs read local files.
    from huggingface_hub import snapshot_download

    if not (parts := _ADDRESS.fullmatch(address)):
        raise LmkitError(f"{address} should have the form hf://datasets/OWNER/NAME[@REVISION]/PATH")
    repository, revision, path = parts.groups()
    patterns = [path + ending for ending in endings]
    try:
        folder = Path(
            snapshot_download(
                repository,
                repo_type="dataset",
                revision=revision and unquote(revision),
                allow_patterns=patterns,
            )
        )
    except Exception as error:  # Which HTTP library raises depends on the hub's version.
        raise LmkitError(
            f"cannot fetch {address}: {_cause(error)}. You can also get {path} from "
            f"https://huggingface.co/datasets/{repository} by other means, and name your copy"
        ) from error

    def matching(names: Iterable[str]) -> set[str]:
        shown = (name for name in names if "/." not in f"/{name}")
        return {name for name in shown if any(fnmatch(name, each) for each in patterns)}

    files = filter(Path.is_file, folder.rglob("*"))
    found = matching(file.relative_to(folder).as_posix() for file in files)
    # With the hub out of reach, its client hands back whatever the cache has.
    if found != {path}:
        listed = _listing(repository, folder)
        if not (_are_all_shards(found) if listed is None else found >= matching(listed)):
            raise LmkitError(
                f"cannot fetch {address}: the hub is out of reach, and the {len(found)} matching "
                "files in its cache are not known to be all of them"
            )
    if not found:
        raise LmkitError(f"{address} does not exist: no file of {repository} matches {path}")
    return sorted(folder / name for name in found)


def _listing(repository: str, snapshot: Path) -> list[str] | None:
    """All the files of the snapshot's commit. The cache keeps the list for use with no network."""
    from huggingface_hub import HfApi

    if (kept := snapshot.parent.with_name(f"lmkit-{snapshot.name}.json")).exists():
        return read_json(kept)["files"]
    try:
        names = HfApi().list_repo_files(repository, revision=snapshot.name, repo_type="dataset")
    except Exception:  # Which HTTP library raises depends on the hub's version.
        return None
    with suppress(OSError):
        write_json(kept, {"files": names})
    return names


def _are_all_shards(names: set[str]) -> bool:
    """Whether no shard is missing, by names such as train-00003-of-00041.parquet."""
    series = Counter(shard and shard.groups() for shard in map(_SHARD.fullmatch, names))
    return bool(series) and all(shard and int(shard[1]) == n for shard, n in series.items())


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the set is gated; accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such set. It may be withdrawn; a private one needs `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the set has no such revision"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "the hub is out of reach, and its cache lacks some of these files"
    return str(error).strip().partition("\n")[0]
