"""Keeps two runs out of one directory. Buckets have no locks, so the owner keeps rewriting a file."""

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from etils import epath

from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import write_record

BEAT_SECONDS = 15.0
"""An owner that misses three beats is taken for dead."""


@contextmanager
def lease(run_dir: epath.Path) -> Iterator[None]:
    """Refuses a directory whose owner is alive, and ends this run if another takes the directory over."""
    path, released = run_dir / "owner.json", threading.Event()
    mine = {"machine": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}

    def take() -> None:
        _wait_for_owner(path)
        write_record(path, mine)

    def keep() -> None:
        pause = BEAT_SECONDS / 15  # Soon at first, to catch a run that started at the same moment.
        while not released.wait(pause):
            if (owner := _owner(path)) and owner["run"] != mine["run"]:
                reason = f"{_describe(owner)} has taken over {run_dir}, so this run stops"
                print(f"error: {reason}", file=sys.stderr, flush=True)
                hosts.abandon(2, reason)
                os._exit(2)
            with suppress(UserError):  # A storage fault is for the stage's own writes to report.
                write_record(path, {**mine, "beat": time.time()})
            pause = BEAT_SECONDS

    hosts.on_first(take)
    if hosts.index() > 0:
        yield
        return
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        with suppress(OSError):
            if (_owner(path) or {}).get("run") == mine["run"]:
                path.unlink()


def _wait_for_owner(path: epath.Path) -> None:
    if not (owner := _owner(path)) or (owner["machine"] == socket.gethostname() and _is_gone(owner["pid"])):
        return
    log.info(f"{_describe(owner)} held {path.parent}; checking that it has stopped")
    for _ in range(45):
        time.sleep(BEAT_SECONDS / 15)
        if not (now := _owner(path)):
            return
        if now != owner:
            raise UserError(f"{_describe(now)} is using {path.parent}. Stop it, or choose another run_dir.")


def _owner(path: epath.Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_text())
    except Exception:  # Storage clients have errors of their own, and the beat must go on.
        return None


def _is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _describe(owner: dict[str, Any]) -> str:
    return f"process {owner['pid']} on {owner['machine']}"
