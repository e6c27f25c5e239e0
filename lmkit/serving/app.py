"""The routes."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.sse import EventSourceResponse, format_sse_event
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from lmkit import __version__
from lmkit.serving import predictions, protocol, retrieval
from lmkit.serving.completions import CompletionRun
from lmkit.serving.errors import error_response, in_field_names
from lmkit.serving.gate import OPEN_ROUTE, Admission
from lmkit.serving.limits import Limits, Refusal
from lmkit.serving.metrics import Metrics
from lmkit.serving.served import ServedModel

T = TypeVar("T")


def build_app(
    models: dict[str, ServedModel],
    indexes: dict[str, retrieval.ServedIndex],
    key: str | None,
    limits: Limits,
    metrics: Metrics,
) -> FastAPI:
    async def refuse(request: Request, error: Exception) -> Response:
        path = request.url.path
        if isinstance(error, HTTPException) and error.status_code == 404:
            if f"/v1{path}" in routes:
                error = Refusal(
                    f"the route is /v1{path}; end the client's base URL with /v1", status=404
                )
            elif path.endswith("/chat/completions"):
                error = Refusal("lmkit serves no chat; use the client's completions", status=404)
        return error_response(error, request.url.path)

    app = FastAPI(
        title="lmkit",
        version=__version__,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": protocol.Error, "description": "The request is refused."}},
        exception_handlers=dict.fromkeys([HTTPException, RequestValidationError], refuse),
    )

    def served(name: str | None) -> ServedModel:
        return _chosen(models, name, "model")

    @app.post("/v1/completions", response_model=protocol.Completion)
    def completions(body: protocol.CompletionRequest, request: Request) -> Response:
        """Continue, summarise or translate each prompt. With `stream`, in server-sent events."""
        completion = CompletionRun(body, served(body.model), request.scope["call"])
        if not body.stream:
            return _answer(completion.whole(), request)
        events, headers = _events(completion.chunks(), request), {"Cache-Control": "no-cache"}
        return EventSourceResponse(events, headers=headers)

    @app.post("/v1/embeddings", response_model=protocol.Embeddings)
    def embeddings(body: protocol.EmbeddingRequest, request: Request) -> Response:
        """A vector for each text."""
        return _answer(predictions.embed(body, served(body.model), request.scope["call"]), request)

    @app.post("/rerank", response_model=protocol.Ranking)
    @app.post("/v2/rerank", response_model=protocol.Ranking)
    @app.post("/v1/rerank", response_model=protocol.Ranking)
    def rerank(body: protocol.RerankRequest, request: Request) -> Response:
        """Order documents by how well a cross-encoder finds that they fit the query."""
        return _answer(predictions.rerank(body, served(body.model), request.scope["call"]), request)

    @app.post("/v1/predict", response_model=protocol.Predictions)
    def predict(body: protocol.PredictRequest, request: Request) -> Response:
        """The records that `lmkit predict` writes, for any of its tasks."""
        return _answer(
            predictions.predict(body, served(body.model), request.scope["call"]), request
        )

    @app.post("/v1/search", response_model=protocol.Predictions)
    def search(body: protocol.SearchRequest, request: Request) -> Response:
        """The hits that `lmkit search` writes, from an --index that is served."""
        if not indexes:
            raise Refusal("this server was started with no index", "index", 404, "index_not_found")
        index, name = _chosen(indexes, body.index, "index"), body.rerank_model
        judge = None if name is None else _chosen(models, name, "rerank_model")
        return _answer(retrieval.search(body, index, judge, request.scope["call"]), request)

    @app.get("/v1/models")
    async def list_models() -> protocol.ModelList:
        """The models that are served."""
        return protocol.ModelList(data=[await show_model(name) for name in models])

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> protocol.ModelCard:
        """One of them."""
        model = served(name)
        return protocol.ModelCard(id=name, created=model.created, task=model.model.task.name)

    @app.get(OPEN_ROUTE)
    async def health() -> dict[str, str]:
        """It needs no key, and answers while the models are busy."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def report_metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(Admission, key=key, limits=limits, metrics=metrics, routes=routes)
    return app


def _chosen(offered: dict[str, T], name: str | None, field: str) -> T:
    if name is None and len(offered) > 1:
        raise Refusal(f"set {field} to one of: {', '.join(offered)}", field)
    if name is not None and name not in offered:
        kind = field.removeprefix("rerank_")
        problem = f"no such {kind} is served; choose from: {', '.join(offered)}"
        raise Refusal(problem, field, 404, f"{kind}_not_found")
    return offered[name or next(iter(offered))]


def _answer(content: dict[str, Any], request: Request) -> Response:
    return Response(_with_warnings(content, request), media_type="application/json")


def _with_warnings(content: dict[str, Any], request: Request) -> bytes:
    """As JSON. Each warning is given once."""
    if warnings := request.scope["call"].warnings:
        content = content | {"warnings": [in_field_names(x, request.url.path) for x in warnings]}
        warnings.clear()
    return to_json(content, fallback=np.ndarray.tolist)


def _events(chunks: Iterator[dict[str, Any]], request: Request) -> Iterator[bytes]:
    try:
        for chunk in chunks:
            yield format_sse_event(data_str=_with_warnings(chunk, request).decode())
    except Exception as error:  # The status has been sent, so an event has to tell.
        yield format_sse_event(data_str=str(error_response(error, request.url.path).body, "utf-8"))
    yield format_sse_event(data_str="[DONE]")
