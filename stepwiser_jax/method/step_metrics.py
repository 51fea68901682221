"""How well single steps are judged. Rates are in percent."""

from collections import Counter
from collections.abc import Iterator, Sequence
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
        return _with_interval("balanced_accuracy", None)
    counts = _counts(steps)
    hits = counts[:, :, 1] - (_counts(baseline)[:, :, 1] if baseline else 0)
    totals = counts.sum(axis=2)
    both = totals.all(axis=1)  # A resample may lack a label.
    return _with_interval("balanced_accuracy", (hits[both] / totals[both]).mean(axis=1))


def prm_score(steps: Sequence[JudgedStep], baseline: Sequence[JudgedStep] = ()) -> dict[str, Any]:
    """PRMBench's metric, less that of a `baseline` on the same steps. The interval resamples problems."""
    return _with_interval(
        "prm_score", mean_f1(_counts(steps)) - (mean_f1(_counts(baseline)) if baseline else 0)
    )


def mean_f1(counts: np.ndarray) -> np.ndarray:
    """The mean of the F1 on wrong steps and the F1 on right ones, from counts [..., label, hit].

    A class that no step has is left out, as PRMBench does for its category of flawless solutions.
    """
    hits, misses, present = counts[..., 1], counts[..., 0].sum(axis=-1, keepdims=True), counts.any(axis=-1)
    return (2 * hits / np.maximum(2 * hits + misses, 1)).sum(axis=-1) / present.sum(axis=-1)


def step_auc(steps: Sequence[JudgedStep]) -> dict[str, Any]:
    """The chance that a right step scores above a wrong one, with a tie as a half. Of the steps that have a score."""
    scored = [step for step in steps if step.chance is not None]
    if len({step.label for step in scored}) < 2:
        return _with_interval("step_auc", None)
    chances, ranks = np.unique(np.array([step.chance for step in scored]), return_inverse=True)
    cells, problems, areas = 2 * ranks + [step.label for step in scored], _problems(scored), []
    for copies in _resamples(problems):
        wrong, right = np.bincount(cells, copies[problems], 2 * len(chances)).reshape(-1, 2).T
        if pairs := wrong.sum() * right.sum():
            areas.append((right * (wrong.cumsum() - wrong / 2)).sum() / pairs)
    return _with_interval("step_auc", np.array(areas))


def by_position(steps: Sequence[JudgedStep]) -> list[dict[str, Any]]:
    counts = Counter((step.position, step.label) for step in steps)
    hits = Counter((step.position, step.label) for step in steps if step.verdict == step.label)
    rows = []
    for position in sorted({step.position for step in steps}):
        row: dict[str, Any] = {"position": position}
        for name, label in ("right", True), ("wrong", False):
            count = counts[position, label]
            row |= {name: count, f"{name}_accuracy": percent(hits[position, label], count)}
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


def _counts(steps: Sequence[JudgedStep]) -> np.ndarray:
    """[sample, label, hit], of the steps and then of each resample. A step with no verdict is a miss."""
    problems = _problems(steps)
    cells = 4 * problems + [2 * step.label + (step.verdict == step.label) for step in steps]
    by_problem = np.bincount(cells, minlength=4 * (problems.max() + 1)).reshape(-1, 4)
    return np.array([copies @ by_problem for copies in _resamples(problems)]).reshape(-1, 2, 2)


def _problems(steps: Sequence[JudgedStep]) -> np.ndarray:
    return np.unique([step.problem for step in steps], return_inverse=True)[1]


def _resamples(problems: np.ndarray) -> Iterator[np.ndarray]:
    """How often each problem is drawn: first once each, and then in each resample."""
    random, count = np.random.default_rng(0), int(problems.max()) + 1
    yield np.ones(count, int)
    for _ in range(RESAMPLES):
        yield np.bincount(random.integers(count, size=count), minlength=count)


def _with_interval(name: str, shares: np.ndarray | None) -> dict[str, Any]:
    if shares is None:
        return {name: None, f"{name}_interval": None}
    bounds = np.percentile(100 * shares[1:], [2.5, 97.5])
    return {name: round(100 * float(shares[0]), 4), f"{name}_interval": bounds.round(4).tolist()}
