"""The HTTP server: what it accepts, what it refuses, and how it stops."""

import asyncio
import functools
import json
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.serving.access import has_key
from stepwiser_jax.serving.batcher import Batcher, Failure, JudgeBatch
from stepwiser_jax.serving.formats import Asked, Entry, Formats, Invalid, Row

_READ_IN_LOOP = 2**16
"""Bytes of a request. A longer one is read in a thread, so that the others needn't wait."""
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Limits:
    queue: int
    """Solutions that wait."""
    request_bytes: int
    held_bytes: int = 2**28
    """Of all unanswered requests together, unless one alone may be larger."""
    silence: float = 60
    """Seconds for which a client may stall while it sends a request, or at the end while it reads the reply."""


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, judge: JudgeBatch, formats: Formats, limits: Limits, key: str | None = None) -> None:
        self._batcher, self._formats, self._limits, self._key = Batcher(judge), formats, limits, key
        self._unanswered: set[asyncio.Future[None]] = set()
        self._held_bytes, self._stopping = 0, False

    async def run(self, bound: socket.socket) -> None:
        """Until SIGTERM or Ctrl-C. A second one doesn't wait for the work in hand."""
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()
        for number in _SIGNALS:
            loop.add_signal_handler(number, signalled.set)
        async with self.serving(bound) as url:
            log.info(f"serving on {url}")
            await signalled.wait()
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            log.info(f"stopping, after the {len(self._unanswered)} requests in hand")
        log.info(f"judged {self._batcher.judged} solutions in {self._batcher.batches} batches")

    @asynccontextmanager
    async def serving(self, bound: socket.socket) -> AsyncIterator[str]:
        """Gives its URL. At the end it takes no more requests, and answers all that it has begun to read."""
        app, formats = web.Application(middlewares=[self._errors_as_json]), self._formats
        app.router.add_get("/health", self._health)
        for read in formats.judge, formats.get_reward, formats.classify, formats.pooling:
            app.router.add_post(f"/{read.__name__}", functools.partial(self._post, read))
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=self._limits.silence
        )
        await runner.setup()
        site, batches = web.SockSite(runner, bound, backlog=4096), asyncio.create_task(self._batcher.run())
        try:
            try:
                await site.start()
            except OSError as error:  # Another server took the port while the judge was loading.
                raise UserError(f"can't serve on {site.name}: {error.strerror}") from None
            yield site.name
            self._stopping = True
            await site.stop()
            await asyncio.gather(*self._unanswered)
        finally:
            await runner.cleanup()
            batches.cancel()

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._stopping:
                raise Refusal(503, "the server is stopping")
            return await handler(request)
        except Refusal as refusal:
            status, message = refusal.status, str(refusal)
        except UserError as error:
            status, message = 400, str(error)
        except web.HTTPClientError as error:
            routes = "GET /health, and POST /judge, /get_reward, /classify and /pooling"
            status, message = error.status, f"{error.reason}. There are {routes}"
        return web.json_response({"error": message}, status=status, headers=_HEADERS.get(status))

    async def _health(self, _: web.Request) -> web.Response:
        counts = {name: getattr(self._batcher, name) for name in ("waiting", "judged", "batches")}
        return web.json_response({"status": "ok", **counts})

    async def _post(self, read: Callable[[Any], Asked], request: web.Request) -> web.Response:
        if self._key and not has_key(request.headers.get("Authorization", ""), self._key):
            raise Refusal(401, "the key is missing or wrong; send it as `Authorization: Bearer KEY`")
        self._unanswered.add(answered := asyncio.get_running_loop().create_future())
        body = bytearray()
        try:
            await self._receive(request, body)
            entries, reply = await _call(len(body), lambda: read(_parsed(body)))
            rows = await self._rows(entries)
            return web.json_response(text=await _call(len(body), lambda: json.dumps(reply(rows))))
        finally:
            self._held_bytes -= len(body)
            self._unanswered.remove(answered)
            answered.set_result(None)

    async def _receive(self, request: web.Request, body: bytearray) -> None:
        most = self._limits.request_bytes
        try:
            while max(len(body), request.content_length or 0) <= most:
                async with asyncio.timeout(self._limits.silence):
                    if not (piece := await request.content.readany()):
                        return
                if self._held_bytes + len(piece) > max(self._limits.held_bytes, most + len(piece)):
                    raise Refusal(429, "the server holds too much text; ask again later")
                body += piece
                self._held_bytes += len(piece)
        except TimeoutError:
            raise Refusal(408, "the rest of the request didn't come") from None
        except web.RequestPayloadError as error:
            raise UserError(f"the request can't be read: {error}") from None
        raise Refusal(413, f"a request may have {most:,} bytes; split it, or raise --max-request-mb")

    async def _rows(self, entries: list[Entry]) -> list[Row]:
        solutions, most = [each for each in entries if isinstance(each, Solution)], self._limits.queue
        if len(entries) > most:
            raise Refusal(413, f"a request may have {most} solutions; split it, or raise --queue")
        if self._batcher.waiting + len(solutions) > most:
            raise Refusal(429, f"{self._batcher.waiting} solutions are waiting; ask again later")
        results = await self._batcher.judge(solutions)
        failures = [each for each in results if isinstance(each, Failure)]
        if passing := [each for each in failures if each.passing]:
            raise Refusal(503, passing[0].message)
        if failures and len(failures) == len(results):
            raise Refusal(500, f"the judge failed: {failures[0].message}")
        remaining = iter(results)

        def row(entry: Entry) -> Row:
            if isinstance(entry, Invalid):
                return _unjudged(entry, "invalid", entry.error)
            result = next(remaining)
            if isinstance(result, Failure):
                return _unjudged(entry, "failed", result.message)
            return {"id": entry.id, **result}

        return list(map(row, entries))


async def _call(size: int, work: Callable[[], Any]) -> Any:
    return work() if size <= _READ_IN_LOOP else await asyncio.to_thread(work)


def _parsed(body: bytearray) -> Any:
    try:
        return json.loads(body, strict=False, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the request is not valid JSON: {error}") from None


def _unjudged(entry: Entry, status: str, error: str) -> Row:
    return {"id": entry.id, "status": status, "first_error": None, "steps": [], "error": error}
