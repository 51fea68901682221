"""The reward that a trainer gets for a completion, in its own process or from the server."""

from collections.abc import Mapping
from typing import Any

from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.judge import has_answer, solution_score
from stepwiser_jax.method.paths import NO_ANSWER, PathScore


def reward_of(solution: Solution, judgment: Mapping[str, Any], by: PathScore) -> float | None:
    """Its path score. With none it has no reward, unless it has no answer either: a policy could otherwise escape
    that penalty by writing nothing, or more than the judge reads."""
    score = solution_score(solution, judgment, by)
    return NO_ANSWER[by] if score is None and not has_answer(solution) else score
