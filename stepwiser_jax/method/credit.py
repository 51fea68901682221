"""Step rewards for a policy: each chunk's tokens get the chunk's reward, less the group's mean."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

_WINDOW = 10
_SURE = 3
"""Standard errors. It is tested at every step, so 2 would often be reached by chance."""


class Rewarded(NamedTuple):
    """One response."""

    tokens: int
    ends: Sequence[int]
    """Of each chunk, in tokens. What follows the last chunk belongs to it."""
    rewards: Sequence[float | None]
    """Of each chunk. None where the judge gave no verdict, which is neither rewarded nor punished."""


def step_advantages(group: Sequence[Rewarded]) -> list[np.ndarray]:
    """A[t] = r[chunk of t] - mean(r), over all the chunks of a group's responses.

    It isn't divided by the deviation, which would blow up the differences between scores that are all near 1.
    """
    rewards = [reward for response in group for reward in response.rewards if reward is not None]
    if len(set(rewards)) < 2:
        return [np.zeros(each.tokens) for each in group]
    mean = fmean(rewards)
    return [
        np.repeat(
            [0 if r is None else r - mean for r in each.rewards], np.diff([0, *each.ends[:-1], each.tokens])
        )
        for each in group
    ]


def gaming(history: Sequence[Mapping[str, Any]]) -> str | None:
    """Says so if, from the first steps to the latest, the judge's marks have climbed and accuracy has not."""
    if len(history) < 2 * _WINDOW or history[0].get("judge_score") is None:
        return None

    def change(name: str) -> tuple[float, float, float]:
        early, late = (
            np.array([step[name] or 0 for step in part]) for part in (history[:_WINDOW], history[-_WINDOW:])
        )
        return early.mean(), late.mean(), np.sqrt((early.var(ddof=1) + late.var(ddof=1)) / _WINDOW)

    (before, after, error), steps = change("accuracy"), change("steps")
    for name in ("judge_score", "positive_steps"):
        low, high, noise = change(name)
        if high - low > _SURE * noise and after - before <= error:
            return (
                f"{name} rose from {low:.3g} to {high:.3g}, while accuracy went from {before:.1%} to {after:.1%} "
                f"and steps per solution from {steps[0]:.1f} to {steps[1]:.1f}"
            )
    return None
