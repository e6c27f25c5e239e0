"""Answer HTTP requests with one model or several."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.inference.engine import CacheOptions, InferenceBatchOptions
from lmkit.kernels.devices import InferenceDeviceOptions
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
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes any free one.", minimum=0, maximum=65535)
    api_key: str | None = option(
        None, "Every route but /health then needs it. Default: LMKIT_API_KEY."
    )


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
    names, key = _named(own.model), own.api_key
    if key is not None and not (key and key == key.strip() and key.isprintable()):
        raise LmkitError(
            "--api-key or LMKIT_API_KEY is empty, or has a line break or a space at its end"
        )
    if not all(map(find_spec, _EXTRA)):
        raise LmkitError(
            f"serving needs `pip install {' '.join(_EXTRA)}`, which is lmkit's extra `serve`"
        )
    from lmkit.serving import app, metrics, served, server, worker

    with server.reserved(own.host, own.port) as place:
        models, work, counts = {}, worker.Worker(), metrics.Metrics()
        for name, source in names.items():
            runner = Runner(
                UserOptions(options | {"model": source}), cache=given.take(CacheOptions)
            )
            models[name] = served.ServedModel(name, runner, limits, work, counts)
            log.info("serving %s (%s) on %s", name, runner.task.name, runner.placement)
        server.run(app.build_app(models, key, limits, counts), work, place, key, limits)


def _named(models: tuple[str, ...]) -> dict[str, str]:
    named: dict[str, str] = {}
    for each in models:
        name, _, source = (
            each.partition("=") if "=" in each and not Path(each).exists() else (each, "", each)
        )
        if not (name and source) or name in named:
            raise LmkitError(f"--model {each}: give each model a name of its own, as NAME=MODEL")
        named[name] = source
    if not named:
        raise LmkitError("name a model to serve with --model")
    return named
