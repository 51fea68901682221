"""The scores that rank a user's samples and weigh their votes: a judge's, or stored ones of any scale."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from stepwiser_jax.data.samples import Sample
from stepwiser_jax.judging.judge import has_answer
from stepwiser_jax.method.paths import PathScore, path_score
from stepwiser_jax.search.picking import vote_weight

Scale = Literal["weights", "log_probabilities", "logits"]

_AS_WEIGHT: dict[Scale, Callable[[float], float]] = {
    "weights": lambda score: max(score, 0.0),
    "log_probabilities": lambda score: math.exp(min(score, 0.0)),
    "logits": lambda score: math.exp(min(score, 0.0)) / (1 + math.exp(-abs(score))),
}


class Scores(NamedTuple):
    values: Sequence[float | None]
    weights: Sequence[float]
    by: PathScore | None
    """None if they aren't made from the scores of steps."""
    scale: Scale | None = None
    """What stored scores were taken to be."""

    @classmethod
    def of_paths(cls, values: Sequence[float | None], by: PathScore) -> "Scores":
        return cls(values, [vote_weight(value, by) for value in values], by)

    @classmethod
    def stored(cls, samples: Sequence[Sample], by: PathScore) -> "Scores":
        """They are the steps' if any sample has several."""
        known = _known(samples)
        if any(len(each.scores) > 1 for each in samples):
            scale = "logits" if max(known, default=0) > 1 else _scale(known)
            paths = ([_step(score, scale) for score in each.scores] for each in samples)
            values = [path_score(steps, by) if steps else None for steps in paths]
            return cls.of_paths(values, by)._replace(scale=scale)
        # Our own scores put a solution with no answer under 0, which says nothing of their scale.
        scale = _scale(_known(each for each in samples if has_answer(each.solution)) or known)
        values = [next(iter(each.scores), None) for each in samples]
        return cls(values, [0.0 if each is None else _AS_WEIGHT[scale](each) for each in values], None, scale)


def _known(samples: Iterable[Sample]) -> list[float]:
    return [score for each in samples for score in each.scores if score is not None]


def _scale(scores: Sequence[float]) -> Scale:
    """No vote may count against its own answer, so scores under 0 are no weights as they are."""
    if min(scores, default=0) >= 0:
        return "weights"
    return "log_probabilities" if max(scores) <= 0 else "logits"


def _step(score: float | None, scale: Scale) -> dict[str, Any]:
    if score is None:
        return {"verdict": None, "score": None}
    chance = _AS_WEIGHT[scale](score)
    return {"verdict": "positive" if chance >= 0.5 else "negative", "score": chance}
