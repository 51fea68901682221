"""Ways to pick one of a problem's whole solutions. None sees the true answer, and a tie goes to the earliest."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.search.drafts import Draft

Ballots = Sequence[str | None]
"""Each solution's answer, with equal answers spelt alike."""


def ballots(drafts: Sequence[Draft], same: Callable[[str, str], bool]) -> Ballots:
    spelling: dict[str, str] = {}
    for answer in dict.fromkeys(draft.answer for draft in drafts):
        if answer is not None:
            spelling[answer] = next(
                (known for known in dict.fromkeys(spelling.values()) if same(known, answer)), answer
            )
    return [spelling.get(draft.answer or "") for draft in drafts]


def best_of_n(drafts: Sequence[Draft], by: PathScore) -> Draft:
    return max(drafts, key=lambda draft: draft.merit(by))


def vote(drafts: Sequence[Draft], cast: Ballots, by: PathScore | None = None) -> Draft:
    """The weightiest solution with the weightiest answer. Each weighs 1, or its path score if `by` names one."""

    def weight(draft: Draft) -> float:
        return 1 if by is None else math.exp(draft.score(by)) if by == "log_sum" else draft.score(by)

    sides = defaultdict(list)
    for draft, answer in zip(drafts, cast, strict=False):
        if answer is not None:
            sides[answer].append(draft)
    return max(max(sides.values(), key=lambda side: sum(map(weight, side)), default=drafts), key=weight)
