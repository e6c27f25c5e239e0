"""Answer HTTP requests with one model or several."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lmkit.data.index import Index, open_index
from lmkit.errors import LmkitError
from lmkit.inference.engine import CacheOptions, InferenceBatchOptions
from lmkit.kernels.devices import InferenceDeviceOptions
from lmkit.loading.retrieval import Embedder
from lmkit.loading.runner import Runner
from lmkit.options import UserOptions, option
from lmkit.progress import log
from lmkit.serving.limits import Limits
from lmkit.training.save_folder import DEFAULT_SAVE_DIR

_LOADING = [InferenceBatchOptions, CacheOptions, InferenceDeviceOptions]
_EXTRA = ("fastapi", "uvicorn", "prometheus_client")


@dataclass(frozen=True)
class ServeOptions:
    """Server"""

    model: tuple[str, ...] = option(
        (DEFAULT_SAVE_DIR,),
        "A model folder, save folder or hub name. NAME=MODEL names it. Repeat it to serve several.",
    )
    index: tuple[str, ...] = option(
        (), "An --index of `lmkit search`, made with a served model. NAME=DIR names it. Repeatable."
    )
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes any free one.", minimum=0, maximum=65535)
    api_key: str | None = option(
        None, "Every route but /health then needs it. Default: LMKIT_API_KEY."
    )
    no_api_key: bool = option(False, "Allow a --host that others can reach, with no key.")


def option_groups() -> list[type]:
    return [ServeOptions, Limits, *_LOADING]


def serve(**options: Any) -> None:
    """Takes the options of `lmkit serve`, and returns after SIGTERM or Ctrl-C."""
    given = UserOptions(options)
    own, limits = (
        given.take(ServeOptions, {"api_key": os.environ.get("LMKIT_API_KEY")}),
        given.take(Limits),
    )
    for group in _LOADING:
        given.take(group)
    given.finish("serve")
    names, key = _named(own.model, "--model"), own.api_key
    if not names:
        raise LmkitError("name a model to serve with --model")
    unclaimed = {name: _opened(Path(x)) for name, x in _named(own.index, "--index").items()}
    if key is not None and not (key and key == key.strip() and key.isprintable()):
        raise LmkitError(
            "--api-key or LMKIT_API_KEY is empty, or has a line break or a space at its end"
        )
    if key and own.no_api_key:
        raise LmkitError("--no-api-key contradicts the key in --api-key or LMKIT_API_KEY")
    if not all(map(find_spec, _EXTRA)):
        raise LmkitError(
            f"serving needs `pip install {' '.join(_EXTRA)}`, which is lmkit's extra `serve`"
        )
    from lmkit.serving import app, metrics, retrieval, served, server, worker

    with server.reserved(own.host, own.port, may_be_public=bool(key or own.no_api_key)) as place:
        models, indexes, work, counts = {}, {}, worker.Worker(), metrics.Metrics()
        for name, source in names.items():
            runner = Runner(
                UserOptions(options | {"model": source}), cache=given.take(CacheOptions)
            )
            embedders = _made_with(runner, unclaimed)
            models[name] = served.ServedModel(name, runner, limits, work, counts)
            for each, embedder in embedders.items():
                indexes[each] = retrieval.ServedIndex(unclaimed.pop(each), embedder, models[name])
            log.info("serving %s (%s) on %s", name, runner.task.name, runner.placement)
        if unclaimed:
            raise LmkitError(
                f"--index {next(iter(unclaimed))} was made with none of these models, or with "
                "another --precision; serve its own, or make it again with `lmkit search`"
            )
        server.run(app.build_app(models, indexes, key, limits, counts), work, place, limits)


def _opened(folder: Path) -> Index:
    if not (index := open_index(folder)):
        raise LmkitError(f"--index {folder} is no index; make one with `lmkit search --index`")
    return index


def _made_with(runner: Runner, indexes: dict[str, Index]) -> dict[str, Embedder]:
    found = {}
    for name, index in indexes.items():
        # Another served model may be one that cannot embed at all.
        with suppress(LmkitError):
            if (embedder := Embedder(runner, index.settings)).identity() == index.made_from[
                "model"
            ]:
                found[name] = embedder
    return found


def _named(values: tuple[str, ...], flag: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for each in values:
        is_named = "=" in each and not Path(each).exists()
        name, _, source = each.partition("=") if is_named else (each, "", each)
        if not (name and source) or name in named:
            kind = flag.lstrip("-")
            raise LmkitError(
                f"{flag} {each}: give each {kind} a name of its own, as NAME={kind.upper()}"
            )
        named[name] = source
    return named
