"""Methods that pick one of a problem's whole solutions. None sees the true answer, and a tie goes to the earliest."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwiser_jax.method.paths import PathScore

Answers = Sequence[str | None]
"""Each solution's answer, with equal answers spelt alike."""


class Candidate(NamedTuple):
    """All that a method knows of a solution."""

    answer: str | None
    """Spelt as its equals are. With none, it casts no vote."""
    rank: tuple[bool, bool, float] = (False, False, 0.0)
    """Highest for the best."""
    weight: float = 0.0
    """Of its vote, where votes are weighted."""


def canonical_answers(answers: Sequence[str | None], same: Callable[[str, str], bool]) -> Answers:
    spelling: dict[str, str] = {}
    for answer in dict.fromkeys(answers):
        if answer is not None:
            spelling[answer] = next(
                (known for known in dict.fromkeys(spelling.values()) if same(known, answer)), answer
            )
    return [None if answer is None else spelling[answer] for answer in answers]


def vote_weight(score: float | None, by: PathScore) -> float:
    """A solution with no score has no weight, and only breaks a tie."""
    return 0.0 if score is None else math.exp(score) if by == "log_sum" else score


def best_first(candidates: Sequence[Candidate]) -> list[int]:
    return sorted(range(len(candidates)), key=lambda at: candidates[at].rank, reverse=True)


def best_of_n(candidates: Sequence[Candidate]) -> int:
    return best_first(candidates)[0]


def majority(candidates: Sequence[Candidate]) -> int:
    """The first solution with the commonest answer."""
    return max(_sides(candidates), key=len)[0]


def weighted_vote(candidates: Sequence[Candidate]) -> int:
    """The best solution with the weightiest answer."""
    winners = max(_sides(candidates), key=lambda side: (sum(candidates[at].weight for at in side), len(side)))
    return max(winners, key=lambda at: candidates[at].rank)


PICKERS: dict[str, Callable[[Sequence[Candidate]], int]] = {
    "majority": majority,
    "best_of_n": best_of_n,
    "weighted_vote": weighted_vote,
}
"""Each gives the index of its pick."""


def _sides(candidates: Sequence[Candidate]) -> list[list[int]]:
    """The solutions that give each answer; or, if none gives any, all of them as one side."""
    sides = defaultdict(list)
    for at, candidate in enumerate(candidates):
        if candidate.answer is not None:
            sides[candidate.answer].append(at)
    return list(sides.values()) or [list(range(len(candidates)))]
