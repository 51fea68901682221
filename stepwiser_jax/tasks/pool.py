"""Worker processes that are killed when they take too long.

Signals fail off the main thread, and neither they nor threads can interrupt a long integer power. Each worker has a
pipe of its own, so the death of one, busy or idle, touches no other; in pebble's pool it can end them all.
"""

import math
import os
import pkgutil
import queue
import resource
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from stepwiser_jax.runtime import meter
from stepwiser_jax.runtime.errors import UserError

WORKERS = min(8, os.cpu_count() or 1)

_in_worker = False


class WorkerPool:
    def __init__(
        self, start: str, arguments: tuple[Any, ...], seconds: float, memory: int | None = None
    ) -> None:
        """Each worker calls `start`, a `module:function`, off the clock, for the function that answers questions."""
        self._setup, self._seconds = (start, arguments, seconds, memory), seconds
        # A worker is timed and killed as a whole, so it needs no workers of its own.
        self._inline = pkgutil.resolve_name(start)(*arguments) if _in_worker else None
        # Last in, first out: a process starts only when all that are running are busy.
        self._free: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for _ in range(WORKERS):
            self._free.put(_Worker())

    def ask(self, *question: Any) -> Any:
        """A worker's reply, or None if it ran out of time or memory on this question. Thread-safe."""
        if self._inline:
            return self._inline(*question)
        worker = self._free.get()
        try:
            if not worker.alive and not worker.start(self._setup):
                raise RuntimeError(f"the answer checker, {self._setup[0]}, failed to start")
            if (reply := worker.ask(question, self._seconds)) is None:
                meter.record_timeout()
            return reply
        finally:
            self._free.put(worker)

    def close(self) -> None:
        for worker in [self._free.get() for _ in range(WORKERS)]:
            worker.stop()
            self._free.put(worker)


class _Worker:
    _process: subprocess.Popen[bytes] | None = None

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, setup: tuple[Any, ...]) -> Any:
        self.stop()
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                # The accelerators are this process's.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "JAX_PLATFORMS": "cpu"},
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is the parent's to handle, and a kill reaches what the worker started.
            )
        return self.ask(setup, None)

    def ask(self, question: Any, seconds: float | None) -> Any:
        reply = None
        try:
            with suppress(EOFError, ConnectionError):
                self._pipe.send(question)
                reply = self._pipe.recv() if self._pipe.poll(seconds) else None
        finally:
            if reply is None or isinstance(reply, Exception):
                self.stop()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._pipe.close()
            self._process = None


def serve(descriptor: int) -> None:
    global _in_worker
    _in_worker, pipe = True, Connection(descriptor)
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError):
        start, arguments, seconds, memory = pipe.recv()
        if memory:
            with suppress(ValueError):  # macOS doesn't allow the limit.
                resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        answer = _caught(pkgutil.resolve_name(start), arguments)
        pipe.send(callable(answer) or answer)
        while True:
            question = pipe.recv()
            signal.alarm(math.ceil(seconds) + 5)  # Ends a stuck worker whose parent was killed.
            reply = _caught(answer, question)
            signal.alarm(0)
            sys.stdout.flush()
            pipe.send(reply)


def _caught(function: Callable[..., Any], arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (MemoryError, RecursionError):
        return None
    except UserError as error:
        return UserError(str(error))
    except (Exception, SystemExit):  # As text, since the parent may not be able to unpickle it.
        return RuntimeError(f"the answer checker failed:\n{traceback.format_exc()}")
