"""Worker processes that are killed when they take too long.

math-verify's own time-outs use signals, which fail off the main thread and can't interrupt a long
integer power. A worker prints a line when it is ready, then answers each line of JSON with another.
"""

import json
import os
import queue
import selectors
import subprocess
import sys
from contextlib import suppress
from typing import Any

WORKERS = min(8, os.cpu_count() or 1)


class WorkerPool:
    def __init__(self, module: str, seconds: float) -> None:
        self._module, self._seconds = module, seconds
        # Last in, first out: a process starts only when all that are running are busy.
        self._free: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(WORKERS):
            self._free.put(None)

    def ask(self, question: Any) -> Any:
        """A worker's reply, or None if it ran out of time or memory on this question. Thread-safe."""
        worker, line = self._free.get(), b""
        try:
            if worker is None or worker.poll() is not None:
                worker = self._start()
            assert worker.stdin
            assert worker.stdout
            with suppress(BrokenPipeError), selectors.DefaultSelector() as selector:
                worker.stdin.write(json.dumps(question).encode() + b"\n")
                worker.stdin.flush()
                selector.register(worker.stdout, selectors.EVENT_READ)
                line = worker.stdout.readline() if selector.select(self._seconds) else b""
        finally:
            self._free.put(worker if line else _stop(worker))
        return json.loads(line) if line.endswith(b"\n") else None

    def close(self) -> None:
        for worker in [self._free.get() for _ in range(WORKERS)]:
            self._free.put(_stop(worker))

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", self._module, str(self._seconds)]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not (worker.stdout and worker.stdout.readline()):
            _stop(worker)
            raise RuntimeError(f"the answer checker, {self._module}, failed to start")
        return worker


def _stop(worker: subprocess.Popen[bytes] | None) -> Any:
    if worker:
        with suppress(BrokenPipeError), worker:
            worker.kill()
