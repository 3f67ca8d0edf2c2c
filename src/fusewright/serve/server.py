"""A server's life: warming up, listening, and finishing its requests when it is told to stop."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from types import FrameType

import uvicorn

from fusewright.engine.jobs import Job
from fusewright.engine.loop import Engine
from fusewright.engine.model import Model, parts_of
from fusewright.engine.parallel.leading import Follower, Leader
from fusewright.engine.parallel.stages import Stages
from fusewright.engine.requests import Requests
from fusewright.engine.streams import complete
from fusewright.errors import Error
from fusewright.serve.access import Access
from fusewright.serve.address import Address, url_of
from fusewright.serve.app import application
from fusewright.serve.limits import Limits
from fusewright.serve.metrics import Metrics
from fusewright.serve.served import Served
from fusewright.serve.worker import STOP_SECONDS, Worker

KEEP_ALIVE = 75
"""Seconds. A client should be the one that closes an idle connection, or it may write to it."""
LAST_WORDS = 1
"""Seconds in which the requests that a stop cuts off are sent their errors."""
SWITCH_SECONDS = 0.001
"""How long a step may wait for Python's lock while another thread prepares a request."""


def serve(model: Model, name: str, address: Address, access: Access, limits: Limits) -> None:
    """It returns after SIGTERM or Ctrl-C. Under tensor parallelism, every rank calls it."""
    forward, about, options = parts_of(model)
    if isinstance(stages := forward.compiled, Stages):
        if stages.collectives.ranks.rank:
            return _follow(Follower(stages), limits)
        forward = Leader(stages)
    if not forward.runs_ahead:
        # Growing would copy the cache while all streams wait. On a CPU, unused pages cost nothing.
        options = options.reserved()
    served, engine, metrics = Served(name, about), Engine(forward, options), Metrics()
    _warm_up(engine, served.requests)
    worker = Worker(engine, partial(_probe, served.requests), metrics, limits.queue)
    config = uvicorn.Config(
        application(served, worker, metrics, access, limits),
        http="h11",  # httptools limits no header, and drops the body of an offer to upgrade.
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=limits.shutdown_seconds + LAST_WORDS,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # It would report each client that sends nonsense, or that was dropped for stalling.
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # A collection of all that the start has made would pause every stream.
    with address.listen(limits.client_seconds) as listener:
        notice = f"Serving {name} at {url_of(listener)}/v1"
        _Server(config, worker, limits, notice).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker, limits: Limits, notice: str):
        super().__init__(config)
        self._worker, self._limits, self._notice = worker, limits, notice

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.start()
        await super().startup(sockets)
        print(self._notice, file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and so fail the command."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cut_off = partial(self._worker.close, "the server is shutting down", 503)
        asyncio.get_running_loop().call_later(self._limits.shutdown_seconds, cut_off)
        await super().shutdown(sockets)
        self._worker.stop()


def _probe(requests: Requests) -> Job:
    return requests.of_text([0], None, {"max_tokens": 1}).jobs[0]


def _warm_up(engine: Engine, requests: Requests) -> None:
    """Does what the first request would wait for. A model that cannot run fails here."""
    complete(engine, requests.of_text([0], 2, {"max_tokens": 2, "temperature": 1}).jobs)
    _ = engine.pace.parity
    with suppress(Error):  # With no usable template, it still continues plain text.
        requests.chat.prompt([{"role": "user", "content": "Hi"}])


def _follow(follower: Follower, limits: Limits) -> None:
    """torchrun signals every rank, but rank 0 needs the others until its requests have ended."""
    seconds = limits.shutdown_seconds + LAST_WORDS + STOP_SECONDS + 1
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: signal.alarm(seconds))
    follower.follow()
