"""Methods that pick one of a problem's whole solutions. None sees the true answer, and a tie goes to the earliest."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.search.drafts import Draft

Answers = Sequence[str | None]
"""Each solution's answer, with equal answers spelt alike."""


def canonical_answers(drafts: Sequence[Draft], same: Callable[[str, str], bool]) -> Answers:
    spelling: dict[str, str] = {}
    for answer in dict.fromkeys(draft.answer for draft in drafts):
        if answer is not None:
            spelling[answer] = next(
                (known for known in dict.fromkeys(spelling.values()) if same(known, answer)), answer
            )
    return [spelling.get(draft.answer or "") for draft in drafts]


def best_of_n(drafts: Sequence[Draft], by: PathScore) -> Draft:
    return max(drafts, key=lambda draft: draft.rank(by))


def vote(drafts: Sequence[Draft], answers: Answers, by: PathScore | None = None) -> Draft:
    """The best solution with the weightiest answer. Each weighs 1, or its path score if `by` names one.

    A solution with no score has no weight, and only breaks a tie.
    """

    def weight(draft: Draft) -> float:
        score = draft.score(by) if by else 1
        return 0 if score is None else math.exp(score) if by == "log_sum" else score

    sides = defaultdict(list)
    for draft, answer in zip(drafts, answers, strict=False):
        if answer is not None:
            sides[answer].append(draft)
    winners = max(sides.values(), key=lambda side: (sum(map(weight, side)), len(side)), default=drafts)
    return best_of_n(winners, by) if by else winners[0]
