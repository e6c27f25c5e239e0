"""What every request passes through: the key, the limits, the metrics and a watch on its client."""

import asyncio
import hmac
import time

from anyio import to_thread
from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lmkit import progress
from lmkit.serving.errors import error_response
from lmkit.serving.limits import Limits, Refusal
from lmkit.serving.metrics import Metrics
from lmkit.serving.worker import HUNG_UP, Call

OPEN_ROUTE = "/health"
_SECONDS_OF_PATIENCE = 60
"""For a client to send its body, or to take a piece of its answer."""


class Admission:
    """The ASGI middleware that admits or refuses each request."""

    def __init__(
        self, app: ASGIApp, key: str | None, limits: Limits, metrics: Metrics, routes: set[str]
    ) -> None:
        self._app, self._key, self._limits = app, key, limits
        self._metrics, self._routes, self._in_flight = metrics, routes, 0
        metrics.in_flight.set_function(lambda: self._in_flight)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route = scope["path"] if scope["path"] in self._routes else "other"
        began, status = time.perf_counter(), 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            try:
                async with asyncio.timeout(_SECONDS_OF_PATIENCE):
                    await send(message)
            except TimeoutError:
                raise Refusal("the client has stopped reading", status=HUNG_UP) from None

        try:
            if (scope["method"], route) != ("GET", OPEN_ROUTE):
                self._check_key(Headers(scope=scope))
            await (self._admit if scope["method"] == "POST" else self._app)(
                scope, receive, noting_status
            )
        except asyncio.CancelledError:  # The server will wait no longer.
            if not status:
                await error_response(Refusal("the server is stopping", status=503), route)(
                    scope, receive, noting_status
                )
        except Exception as error:
            response = error_response(error, route)
            if not status:
                await response(scope, receive, noting_status)
        self._metrics.requests.labels(route, status or HUNG_UP).inc()
        self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
        return None

    def _check_key(self, headers: Headers) -> None:
        """FastAPI's `HTTPBearer` runs only after a stranger's body has been read and parsed."""
        scheme, given = get_authorization_scheme_param(headers.get("authorization"))
        if self._key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            problem = "send the server's key in the header `Authorization: Bearer KEY`"
            raise Refusal(problem, status=401, code="invalid_api_key")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        if self._in_flight >= self._limits.max_queue:
            problem = f"the server has its limit of {self._in_flight:,} requests; try again soon"
            raise Refusal(problem, status=429, code="queue_full")
        # A route that is not `async` gets a thread, and keeps it while it waits for the model.
        to_thread.current_default_thread_limiter().total_tokens = self._limits.max_queue
        self._in_flight += 1
        try:
            await self._run(scope, await self._body(receive), receive, send)
        finally:
            self._in_flight -= 1

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        # With the body read, all that can still come is word that the client has gone.
        gone = asyncio.ensure_future(receive())
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(gone)

        # A notice may quote the client's text, so it goes to the client and not to the log.
        with progress.quiet() as warnings:
            call = Call(warnings)
            gone.add_done_callback(lambda _: call.end())
            try:
                await self._app({**scope, "call": call}, replay, send)
            finally:
                gone.cancel()

    async def _body(self, receive: Receive) -> bytes:
        body, has_more = bytearray(), True
        try:
            async with asyncio.timeout(_SECONDS_OF_PATIENCE):
                while has_more:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise Refusal("the client has gone", status=HUNG_UP)
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    has_more = message.get("more_body", False)
        except TimeoutError:
            raise Refusal(
                f"the body took over {_SECONDS_OF_PATIENCE} seconds", status=408
            ) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            problem = f"the body is larger than this server's limit of {limit:,} bytes"
            raise Refusal(problem, status=413, code="limit_exceeded")
