"""Listens, and stops when asked."""

import asyncio
import gc
import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI

from lmkit.errors import LmkitError
from lmkit.progress import log
from lmkit.runtime.memory import gc_threshold
from lmkit.runtime.signals import handling
from lmkit.serving.limits import Limits
from lmkit.serving.worker import Worker

_SECONDS_KEPT_ALIVE = 75
"""Longer than the minute that load balancers usually keep a connection for."""
_SECONDS_STALLED, _SECONDS_WHEN_STOPPING = 20, 3
_BACKLOG = 2048


@contextmanager
def reserved(host: str, port: int, may_be_public: bool) -> Iterator[socket.socket]:
    """A socket that does not listen yet, so that a port in use shows before any model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise LmkitError(
                f"anyone who can reach --host {host} could use this server; "
                "set LMKIT_API_KEY or --api-key, or pass --no-api-key"
            )
        place = socket.socket(family, kind, protocol)
        place.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        place.bind(address)
    except (OSError, UnicodeError) as error:
        raise LmkitError(f"cannot listen on --host {host} --port {port}: {error}") from error
    with place:
        yield place


class _Server(uvicorn.Server):
    """uvicorn waits for ever for the rest of a header, or for a client to take its answer."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().serve(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_clients(self) -> None:
        since: dict[Any, float] = {}
        while True:
            await asyncio.sleep(1)
            now, open_now = time.monotonic(), self.server_state.connections
            waits = ((each, self._awaited(each)) for each in open_now)
            since = {x: since.get(x, now) for x in waits if x[1]}
            patience = _SECONDS_WHEN_STOPPING if self.should_exit else _SECONDS_STALLED
            for (connection, _), start in since.items():
                if now - start >= patience:
                    connection.transport.abort()

    def _awaited(self, connection: Any) -> Hashable:
        """What the client has yet to do, if anything. It changes as the client gets on."""
        cycle = connection.cycle
        if unsent := connection.transport.get_write_buffer_size():
            return "take", id(cycle), unsent
        if cycle is None or cycle.response_complete:
            is_between_requests = connection.timeout_keep_alive_task is not None
            return None if is_between_requests else ("send a header", id(cycle))
        # The gate gives a body its own time, which is too long once the server is stopping.
        return ("send a body", id(cycle)) if cycle.more_body and self.should_exit else None


def run(app: FastAPI, worker: Worker, place: socket.socket, limits: Limits) -> None:
    """The models stay on the thread that loaded them, as OpenMP is slower with a second team."""
    # uvicorn's log of requests would hold whatever a client puts in an address.
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=limits.max_shutdown_seconds,
        timeout_keep_alive=_SECONDS_KEPT_ALIVE,
        backlog=_BACKLOG,
    )
    server = _Server(config)
    http = threading.Thread(target=server.run, args=([place],), name="http")
    address, port = place.getsockname()[:2]
    place.listen(_BACKLOG)
    # New garbage may hold a large request, so it is collected often, but without the old objects.
    gc.freeze()
    with _stopping_on_signals(server), gc_threshold(2000):
        http.start()
        try:
            log.info(
                "listening on http://%s:%d", f"[{address}]" if ":" in address else address, port
            )
            worker.run(lambda: http.is_alive() and not server.force_exit)
        finally:
            server.should_exit = server.force_exit = True
            http.join()
            gc.unfreeze()


def _stopping_on_signals(server: uvicorn.Server) -> AbstractContextManager[None]:
    """The first lets the requests in flight finish. A second does not wait for them."""

    def stop(number: int, frame: object) -> None:
        server.force_exit, server.should_exit = server.should_exit, True

    return handling((signal.SIGTERM, signal.SIGINT), stop)
