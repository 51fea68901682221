"""Progress bars and log lines, on stderr. Other hosts than the first show only warnings."""

import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from stepwiser_jax.runtime import hosts

log = logging.getLogger("stepwiser")


class _BetweenBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if prefix or hosts.index() == 0:
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


def log_to_stderr() -> None:
    warn_once.cache_clear()
    log.handlers = [_BetweenBars()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def progress(
    name: str, total: int, unit: str, tokens: Callable[[], int], done: int = 0
) -> Iterator[Callable[..., None]]:
    """Shows time left and tokens a second, read from the running count `tokens`.

    Yields `advance(units, **figures)`.
    """
    start, tokens_at_start, stopped = time.monotonic(), tokens(), threading.Event()
    latest: dict[str, float] = {}

    def advance(units: int, **figures: float) -> None:
        latest.update(figures)
        bar.n += units

    def show() -> None:
        if bar.disable:
            return
        rate = (tokens() - tokens_at_start) / (time.monotonic() - start)
        figures = [f"{key} {value:.3g}" for key, value in latest.copy().items()]
        bar.set_postfix_str(", ".join([f"{rate:,.0f} tokens/s", *figures] if rate else figures))

    def keep_showing() -> None:  # In a thread, because one shard can take an hour.
        while not stopped.wait(0.5 if sys.stderr.isatty() else 30):
            show()

    with tqdm(desc=name, total=total, initial=done, unit=unit, smoothing=0, disable=hosts.index() > 0) as bar:
        ticker = threading.Thread(target=keep_showing, daemon=True)
        ticker.start()
        try:
            yield advance
        finally:
            stopped.set()
            ticker.join()
            show()
