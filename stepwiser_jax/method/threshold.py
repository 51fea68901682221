"""Picks the score under which a step is taken to be wrong."""

from collections.abc import Sequence

import numpy as np


def best_threshold(chances: Sequence[Sequence[float | None]], labels: Sequence[int]) -> float | None:
    """The one with the highest first-error F1 on these solutions; of several, the nearest to a half.

    It lies midway between two scores. None if the solutions lack a group, or no threshold finds any of both.
    """
    flawless, spans = np.array(labels) < 0, []
    if flawless.all() or not flawless.any():
        return None
    for steps, label in zip(chances, labels, strict=True):
        # A solution is a hit above its wrong step's score, and up to the least of its right steps'.
        right, wrong = (steps, -1.0) if label < 0 else (steps[:label], steps[label])
        least = min((-1.0 if chance is None else chance for chance in right), default=1.0)
        spans.append((1.0 if wrong is None else wrong, least))
    low, high = np.array(spans).T
    edges = np.unique(np.clip([0, 1, *low, *high], 0, 1))
    tried = np.array(
        sorted(
            [0.5, *map(_middle, edges[:-1].tolist(), edges[1:].tolist())], key=lambda each: abs(each - 0.5)
        )
    )
    hits = (low < tried[:, None]) & (tried[:, None] <= high)
    error, correct = hits[:, ~flawless].mean(axis=1), hits[:, flawless].mean(axis=1)
    f1 = 2 * error * correct / np.maximum(error + correct, 1e-12)
    return float(tried[f1.argmax()]) if f1.any() else None


def _middle(low: float, high: float) -> float:
    """With few digits, so that what is printed can be given to --threshold."""
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 17))
    return next((each for each in rounded if abs(2 * each - low - high) <= (high - low) / 4), high)
