"""Answer HTTP requests with one model or several."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lmkit.checkpoints.model_folder import DEFAULT_SAVE_DIR
from lmkit.engine.engine import EngineOptions
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.options import option, parse_flags, resolve
from lmkit.pipeline.loaded_model import LoadConfig, LoadedModel, open_model
from lmkit.pipeline.retrieval import Embedder
from lmkit.pipeline.search_index import Index, open_index
from lmkit.progress import log
from lmkit.runtime.devices import InferenceDeviceOptions
from lmkit.serving.limits import Limits

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")


@dataclass(frozen=True)
class ServeOptions:
    """Server"""

    model: tuple[str, ...] = option(
        (DEFAULT_SAVE_DIR,),
        "A model folder, save folder or hub name. NAME=MODEL names it. Repeat it to serve several.",
        path="named",
    )
    index: tuple[str, ...] = option(
        (),
        "An --index of `lmkit search`, made with a served model. NAME=DIR names it. Repeatable.",
        path="named",
    )
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes any free one.", minimum=0, maximum=65535)
    api_key: str | None = option(
        None, "Every route but /health then needs it. Default: LMKIT_API_KEY."
    )
    no_api_key: bool = option(False, "Allow a --host that others can reach, with no key.")


@dataclass(frozen=True)
class ServeConfig:
    server: ServeOptions
    limits: Limits
    loading: LoadConfig


def option_groups() -> list[type]:
    return [ServeOptions, Limits, EngineOptions, InferenceDeviceOptions]


@configurable(option_groups)
def serve(**options: Any) -> None:
    """Takes the options of `lmkit serve`, and returns after SIGTERM or Ctrl-C."""
    flags = parse_flags(options, option_groups(), "serve")
    config = resolve(ServeConfig, {"api_key": os.environ.get("LMKIT_API_KEY")}, flags)
    own, limits = config.server, config.limits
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
            # Messages name the model as clients know it, and not by its path.
            model = replace(open_model(replace(config.loading, model=(source,))), name=name)
            claimed = [each for each, index in unclaimed.items() if _has_made(model, index)]
            models[name] = served.ServedModel(model, limits, work, counts)
            for each in claimed:
                indexes[each] = retrieval.ServedIndex(unclaimed.pop(each), models[name])
            log.info("serving %s (%s) on %s", name, model.task.name, model.placement)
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


def _has_made(model: LoadedModel, index: Index) -> bool:
    try:
        return Embedder(model, index.settings).identity() == index.made_from["model"]
    except LmkitError:  # A served model may be one that cannot embed at all.
        return False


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
