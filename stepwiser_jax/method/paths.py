"""One number for a whole solution, from its steps' verdicts and probabilities."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

PathScore = Literal["count", "log_sum", "mean", "min", "last"]

NO_ANSWER: dict[PathScore, float] = {"count": -1e5, "log_sum": -1e5, "mean": -2, "min": -2, "last": -2}
"""Added to the score of a solution that has no final answer. It puts such solutions below all others, and keeps
their order, which matters in subjects whose solutions state no answer."""

_LEAST = 1e-12
"""Keeps the logarithm finite."""


def path_score(steps: Sequence[Mapping[str, Any]], by: PathScore) -> float | None:
    """Of the steps that have a verdict. None if one has none, unless an earlier step is already wrong.

    Each has the `verdict`, `score` and any `neutral` of a judgment. An empty path scores as one wrong step.
    """
    verdicts = [step["verdict"] for step in steps]
    if None in verdicts and (
        "negative" not in verdicts[: verdicts.index(None)] or (by == "last" and verdicts[-1] is None)
    ):
        return None
    judged = [step for step in steps if step["verdict"]] or [{"verdict": "negative", "score": 0.0}]
    # A served judge may give verdicts alone.
    positive = [
        float(step["verdict"] == "positive") if step["score"] is None else step["score"] for step in judged
    ]
    not_wrong = [min(1.0, p + (step.get("neutral") or 0)) for p, step in zip(positive, judged, strict=True)]
    return {
        "count": verdicts.count("positive"),
        "log_sum": sum(math.log(max(p, _LEAST)) for p in not_wrong),
        "mean": fmean(positive),
        "min": min(not_wrong),
        "last": not_wrong[-1],
    }[by]


def rank(answered: bool, score: float | None) -> tuple[bool, bool, float]:
    """A sort key, highest for the best. No answer ranks last, however sound the steps; then comes no score."""
    return answered, score is not None, score or 0.0
