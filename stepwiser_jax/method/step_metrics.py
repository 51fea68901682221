"""How well single steps are judged. Rates are in percent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwiser_jax.method.metrics import RESAMPLES, percent

_BINS = 10


class JudgedStep(NamedTuple):
    problem: str
    position: int
    label: bool
    verdict: bool | None
    chance: float | None
    """That the step is not wrong, by the judge."""


def balanced_accuracy(steps: Sequence[JudgedStep], baseline: Sequence[JudgedStep] = ()) -> dict[str, Any]:
    """The mean of the accuracies on right and on wrong steps, less that of a `baseline` on the same steps.

    The 95% interval is from resampling problems, since the steps of one problem are not independent.
    """
    if len({step.label for step in steps}) < 2:
        return {"balanced_accuracy": None, "balanced_accuracy_interval": None}
    problems = np.unique([step.problem for step in steps], return_inverse=True)[1]
    hits = _hits(steps) - (_hits(baseline) if baseline else 0)
    sums = np.zeros((problems.max() + 1, 2, 2))  # By problem and label: the hits, and the steps.
    labels = np.array([step.label for step in steps], int)
    np.add.at(sums, (problems, labels), np.stack([hits, np.ones_like(hits)], 1))
    random = np.random.default_rng(0)
    totals = np.array(
        [sums.sum(axis=0), *(random.choice(sums, len(sums)).sum(axis=0) for _ in range(RESAMPLES))]
    )
    totals = totals[totals[:, :, 1].all(axis=1)]  # A resample may lack a label.
    accuracy, *resampled = 100 * (totals[:, :, 0] / totals[:, :, 1]).mean(axis=1)
    return {
        "balanced_accuracy": round(float(accuracy), 4),
        "balanced_accuracy_interval": np.percentile(resampled, [2.5, 97.5]).round(4).tolist(),
    }


def by_position(steps: Sequence[JudgedStep]) -> list[dict[str, Any]]:
    rows = []
    for position in sorted({step.position for step in steps}):
        row: dict[str, Any] = {"position": position}
        for name, label in ("right", True), ("wrong", False):
            hits = _hits([step for step in steps if (step.position, step.label) == (position, label)])
            row |= {name: len(hits), f"{name}_accuracy": percent(float(hits.sum()), len(hits))}
        rows.append(row)
    return rows


def calibration(steps: Sequence[JudgedStep]) -> dict[str, Any] | None:
    """Of the steps that have a probability. `error` is the expected calibration error, over 10 equal bins."""
    if not (scored := [(step.chance, step.label) for step in steps if step.chance is not None]):
        return None
    chances, labels = np.array(scored, float).T
    places = np.minimum(chances * _BINS, _BINS - 1).astype(int)
    bins = [
        (chances[places == at].sum(), labels[places == at].sum(), int((places == at).sum()))
        for at in range(_BINS)
    ]
    return {
        "error": percent(float(sum(abs(said - right) for said, right, _ in bins)), len(scored)),
        "brier": round(float(np.mean((chances - labels) ** 2)), 6),
        "bins": [
            {"steps": count, "predicted": percent(float(said), count), "right": percent(float(right), count)}
            for said, right, count in bins
        ],
    }


def _hits(steps: Sequence[JudgedStep]) -> np.ndarray:
    return np.array([step.verdict == step.label for step in steps], float)
