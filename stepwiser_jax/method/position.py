"""The baseline that reads nothing: whatever the solution, it blames the same step or none."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from stepwiser_jax.method.step_metrics import JudgedStep, mean_f1


def position_hits(labels: Sequence[int], by: Literal["f1", "accuracy"]) -> list[float]:
    """Each solution's chance of a hit, under the rule that does best on these very solutions.

    For accuracy it gives the commonest label. F1 needs hits in both groups, so it blames the commonest wrong step,
    which has a share a of the errors, with chance 1 / (1 + √a), and otherwise none. Its F1 is 2a / (1 + √a)².
    """
    counts = Counter(labels)
    if by == "accuracy" or counts[-1] in (0, len(labels)):
        [(commonest, _)] = counts.most_common(1)
        return [float(label == commonest) for label in labels]
    del counts[-1]
    [(step, count)] = counts.most_common(1)
    blames = 1 / (1 + math.sqrt(count / counts.total()))
    return [1 - blames if label < 0 else blames * (label == step) for label in labels]


def position_verdicts(steps: Sequence[JudgedStep]) -> list[JudgedStep]:
    """Of the rule with the best PRMScore, among those that blame one step, and those that blame all from one on."""
    positions, labels = np.array([(step.position, step.label) for step in steps]).T
    places = np.arange(positions.max() + 1)
    accepts = np.concatenate([places != places[:, None], places < places[:, None], [places >= 0]])
    wrong, right = (np.bincount(positions[labels == side], minlength=len(places)) for side in (0, 1))
    counts = np.array([[accepts @ wrong, ~accepts @ wrong], [~accepts @ right, accepts @ right]])
    best = accepts[mean_f1(counts.transpose(2, 0, 1)).argmax()].tolist()
    return [step._replace(verdict=best[step.position], chance=None) for step in steps]
