"""One number for a whole solution, from its steps' verdicts and probabilities."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from stepwiser_jax.method.verdicts import Rating

PathScore = Literal["count", "log_sum", "mean", "min", "last"]

_LEAST = 1e-12
"""Keeps the logarithm finite."""


def path_scores(ratings: Sequence[Rating | None], scores: Sequence[float | None]) -> dict[PathScore, float]:
    """With p the probability that a step is correct. A step with no verdict has p = 0, as has an empty path."""
    p = [score or 0.0 for score in scores] or [0.0]
    return {
        "count": list(ratings).count("positive"),
        "log_sum": sum(math.log(max(each, _LEAST)) for each in p),
        "mean": fmean(p),
        "min": min(p),
        "last": p[-1],
    }
