"""Progress bars and log lines, on stderr."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("stepwiser")


class _BetweenBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def log_to_stderr() -> None:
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
    start, tokens_at_start = time.monotonic(), tokens()
    interval = 0.2 if sys.stderr.isatty() else 30
    with tqdm(desc=name, total=total, initial=done, unit=unit, mininterval=interval, smoothing=0.1) as bar:

        def advance(units: int, **figures: float) -> None:
            rate = (tokens() - tokens_at_start) / (time.monotonic() - start)
            shown = [f"{rate:,.0f} tokens/s", *(f"{key} {value:.3g}" for key, value in figures.items())]
            bar.set_postfix_str(", ".join(shown), refresh=False)
            bar.update(units)

        yield advance
