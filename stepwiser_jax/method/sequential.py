"""How sure a label is, and which rollouts to draw next so that few are spent on sure ones."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from stepwiser_jax.method.labels import Rule


class Estimate(NamedTuple):
    """Of Q at one cut."""

    successes: int
    drawn: int
    full: int | None
    """The rollouts that the paper's estimate takes; None where Q is known, as after the last chunk."""

    @property
    def q(self) -> Fraction:
        return Fraction(self.successes, self.drawn)

    @property
    def left(self) -> int:
        return self.full - self.drawn if self.full else 0


class Label(NamedTuple):
    positive: bool
    confidence: float
    """The chance that drawing all the rollouts afresh would give the same label."""


def estimates(
    responses: Sequence[bool], outcomes: Sequence[Sequence[bool]], correct: bool, m: int
) -> list[Estimate]:
    """Q[0] from the problem's `responses`, Q[i] from the `outcomes` at each inner cut, the last from `correct`."""
    inner = [Estimate(sum(drawn), len(drawn), m) for drawn in outcomes]
    return [Estimate(sum(responses), len(responses), len(responses)), *inner, Estimate(int(correct), 1, None)]


@functools.cache
def chance_positive(rule: Rule, before: Estimate, after: Estimate, afresh: bool = False) -> float:
    """The chance that `rule` says positive once the rollouts left are drawn, or once all are drawn `afresh`."""
    chances = {True: 0.0, False: 0.0}
    for q_before, chance_before in _futures(before, afresh):
        for q_after, chance_after in _futures(after, afresh):
            chances[rule(q_before, q_after)] += chance_before * chance_after
    return chances[True] / sum(chances.values())  # Exactly 0 or 1 when no future can change the label.


def _futures(estimate: Estimate, afresh: bool) -> list[tuple[Fraction, float]]:
    """Each value that the full estimate can take, with its beta-binomial chance under Jeffreys' prior."""
    if estimate.full is None:
        return [(estimate.q, 1.0)]
    kept, n = (0, estimate.full) if afresh else (estimate.successes, estimate.left)
    a, b = estimate.successes + 0.5, estimate.drawn - estimate.successes + 0.5
    return [
        (
            Fraction(kept + k, estimate.full),
            math.comb(n, k) * math.exp(_log_beta(a + k, b + n - k) - _log_beta(a, b)),
        )
        for k in range(n + 1)
    ]


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


@dataclass(frozen=True)
class Labeller:
    rule: Rule
    stop_at_negative: bool

    def identity(self) -> dict[str, object]:
        return {"rule": self.rule.name, **self.rule.parameters, "stop_at_negative": self.stop_at_negative}

    def labels(self, q: Sequence[Estimate]) -> list[Label]:
        """A label per chunk. With all rollouts drawn it is the rule's; with fewer, the rule's likelier one."""
        labels = []
        for before, after in itertools.pairwise(q):
            positive = chance_positive(self.rule, before, after) > 0.5
            again = chance_positive(self.rule, before, after, afresh=True)
            labels.append(Label(positive, again if positive else 1 - again))
            if self.stop_at_negative and not positive:
                break
        return labels

    def next_rollouts(self, q: Sequence[Estimate], certainty: float) -> dict[int, int]:
        """How many more rollouts to draw at each cut; none once every label is settled.

        A label is settled when the rollouts left would leave it as it is, with chance `certainty`. Abs-Q
        is settled only by a success or by all M failing, so its labels are exactly those of fixed M.
        """
        absolute, wanted = self.rule.name == "abs_q", {}
        for cut in range(1, len(q)):
            chance = chance_positive(self.rule, q[cut - 1], q[cut])
            if max(chance, 1 - chance) < (1 if absolute else certainty):
                open_cuts = [at for at in ((cut,) if absolute else (cut, cut - 1)) if q[at].left]
                least_known = min(open_cuts, key=lambda at: q[at].drawn)
                # Rounds grow with what is drawn, so that a doubtful label takes few of them.
                wanted[least_known] = min(
                    q[least_known].left, max(1 if absolute else 2, q[least_known].drawn // 3)
                )
            if self.stop_at_negative and (wanted or chance <= 0.5):
                break
        return wanted


def all_rollouts(q: Sequence[Estimate]) -> dict[int, int]:
    """The paper's way: M at every cut."""
    return {cut: estimate.left for cut, estimate in enumerate(q) if estimate.left}
