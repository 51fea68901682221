"""ProcessBench's metric and bootstrap intervals. Rates are in percent."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 2000


class Outcome(NamedTuple):
    """What became of one item."""

    hit: float
    """1 if the predicted first error is the true one, else 0; or the chance of that."""
    flawless: bool
    """Which of the two groups it is in."""


def harmonic_mean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return 2 * a * b / np.maximum(a + b, 1e-12)


def first_error_f1(subsets: Mapping[str, Sequence[Outcome]]) -> dict[str, Any]:
    """Each subset's harmonic mean of the hit rates on its two groups, and their mean over subsets.

    Intervals are 95%, from resampling items within each group. A subset that lacks a group has no F1.
    """
    reports, scored = {}, []
    for index, (name, outcomes) in enumerate(subsets.items()):
        error, correct, f1 = _resampled(outcomes, index)
        scored += [] if f1 is None else [f1]
        reports[name] = {
            **_with_interval("f1", f1),
            "error_accuracy": None if error is None else _percent(error[0]),
            "correct_accuracy": None if correct is None else _percent(correct[0]),
            "count": len(outcomes),
        }
        if f1 is None:
            lacking = " and no ".join(
                kind for kind, hits in (("wrong", error), ("right", correct)) if hits is None
            )
            reports[name]["note"] = f"has no {lacking} solutions, so it has no F1 and is left out of the mean"
    return {**_with_interval("f1", np.stack(scored).mean(axis=0) if scored else None), "subsets": reports}


def f1_difference(
    first: Mapping[str, Sequence[Outcome]], second: Mapping[str, Sequence[Outcome]]
) -> dict[str, Any]:
    """The first's F1 less the second's, on the same items in the same order. Each resample serves both."""
    differences = {}
    for index, name in enumerate(first):
        ours, theirs = (_resampled(outcomes[name], index)[2] for outcomes in (first, second))
        differences[name] = None if ours is None or theirs is None else ours - theirs
    scored = [difference for difference in differences.values() if difference is not None]
    return {
        **_with_interval("difference", np.stack(scored).mean(axis=0) if scored else None),
        "subsets": {name: _with_interval("difference", each) for name, each in differences.items()},
    }


def _resampled(
    outcomes: Sequence[Outcome], index: int
) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
    """The hit rates with and without an error, and F1. `index` and the groups' sizes decide the resamples."""
    groups = [[outcome.hit for outcome in outcomes if outcome.flawless == side] for side in (False, True)]
    error, correct = (_means(hits, 2 * index + side) if hits else None for side, hits in enumerate(groups))
    return error, correct, None if error is None or correct is None else harmonic_mean(error, correct)


def rate(name: str, values: Sequence[float]) -> dict[str, Any]:
    """The mean of `values` under `name`, and its 95% interval under `name_interval`."""
    return _with_interval(name, _means(values, 0))


def percent(count: float, total: int) -> float | None:
    return round(100 * count / total, 4) if total else None


def coin_flip_hit(label: int, steps: int) -> float:
    """The chance that fair coin flips, one a step, name the true first error."""
    return 0.5 ** (steps if label < 0 else label + 1)


def _means(values: Sequence[float], stream: int) -> np.ndarray:
    """The mean of `values`, followed by the means of its resamples."""
    sample, random = np.array(values, float), np.random.default_rng(stream)
    batches = (random.choice(sample, (100, len(sample))).mean(axis=1) for _ in range(RESAMPLES // 100))
    return np.concatenate([sample.mean(keepdims=True), *batches])


def _with_interval(name: str, means: np.ndarray | None) -> dict[str, Any]:
    if means is None:
        return {name: None, f"{name}_interval": None}
    bounds = np.percentile(means[1:], [2.5, 97.5])
    return {name: _percent(means[0]), f"{name}_interval": [_percent(bound) for bound in bounds]}


def _percent(share: float) -> float:
    return round(100 * float(share), 4)
