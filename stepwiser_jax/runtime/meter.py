"""Counts the tokens that this process puts through any model, for progress lines, logs and reports."""

import time
from collections import Counter
from typing import NamedTuple

_counts: Counter[str] = Counter()


class Reading(NamedTuple):
    seconds: float
    tokens: int
    flops: int
    timeouts: int
    """Answer checks that ran out of time."""


def record(tokens: int, parameters: int, backward: bool = False) -> None:
    """Model FLOPs are 2 a parameter and token, or 6 with a backward pass. Attention and recomputing don't count."""
    _counts.update(tokens=tokens, flops=(6 if backward else 2) * parameters * tokens)


def record_timeout() -> None:
    _counts.update(timeouts=1)


def read(since: Reading | None = None) -> Reading:
    now = time.monotonic(), *(_counts[name] for name in Reading._fields[1:])
    return Reading._make(value - start for value, start in zip(now, since or (0, 0, 0, 0), strict=True))
