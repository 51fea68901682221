"""Tells when a judge has stopped telling steps apart."""

from collections.abc import Sequence
from statistics import fmean

from stepwiser_jax.training.logs import Metrics

WINDOW = 10
"""In steps. A shorter run is a trial of the pipeline, of which no learning is expected."""
_ALIKE = 0.95


def collapse(history: Sequence[Metrics]) -> str | None:
    """What has gone wrong over the latest steps, if anything."""
    if len(recent := history[-WINDOW:]) < WINDOW:
        return None
    positive, unparsable, no_signal, reward = (
        fmean(metrics[name] for metrics in recent)
        for name in ("positive_verdicts", "unparsable", "no_signal", "reward")
    )
    if unparsable > 0.9:
        return f"{unparsable:.0%} of its replies have no verdict; try judge.force_verdict=true"
    if not 1 - _ALIKE <= (share := positive / (1 - unparsable)) <= _ALIKE:
        return f"{share:.0%} of its verdicts are positive; check label.balance, or lower the learning rate"
    if no_signal > 0.95 and reward < 0.7:
        return f"{no_signal:.0%} of groups give no signal while the reward is {reward:.2f}; raise clip_high"
    return None


def constant(verdicts: Sequence[bool | None]) -> str | None:
    """Says so if the verdicts on steps of both classes are nearly all alike."""
    if not (given := [verdict for verdict in verdicts if verdict is not None]):
        return f"gives no verdict on any of {len(verdicts)} validation steps"
    usual = fmean(given) > 0.5
    if given.count(usual) <= _ALIKE * len(given):
        return None
    word = "positive" if usual else "negative"
    return f"says {word} in {given.count(usual)} of its {len(given)} verdicts on validation steps of both classes"
