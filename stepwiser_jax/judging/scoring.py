"""Scores predictions against a benchmark's labels."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from stepwiser_jax.data.predictions import Prediction, Truth
from stepwiser_jax.data.solutions import Item
from stepwiser_jax.method.metrics import Outcome, coin_flip_hit, f1_difference, first_error_f1, percent
from stepwiser_jax.method.step_metrics import JudgedStep, balanced_accuracy, by_position, calibration
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.tasks.task import problem_id


def score(
    items: Sequence[Item], predictions: Mapping[str, Prediction], trained_on: Collection[str] | None = None
) -> dict[str, Any]:
    """ProcessBench's metric on the items that have a prediction. `trained_on` has problem ids, if known.

    `f1` groups items as the official evaluator does, by whether a step is wrong. `by_final_answer` groups
    them as the StepWiser paper does, by whether the final answer is.
    """
    covered = [item for item in items if item.id in predictions]

    def hit(item: Item) -> float:
        return predictions[item.id].first_error == item.label

    def f1(
        scored: Sequence[Item] = covered,
        hit: Callable[[Item], float] = hit,
        flawless: Callable[[Item], bool] = lambda item: item.label < 0,
    ) -> dict[str, Any]:
        return first_error_f1(
            _by_subset((item.subset, Outcome(hit(item), flawless(item))) for item in scored)
        )

    answers_known = all(item.final_answer_correct is not None for item in covered)
    unseen = [item for item in covered if problem_id(item.problem) not in (trained_on or ())]
    missed = [each.miss for item in covered if (each := predictions[item.id]).first_error is None]
    return {
        **f1(),
        "by_final_answer": f1(flawless=lambda item: bool(item.final_answer_correct))
        if answers_known
        else None,
        "f1_coin_flip": f1(hit=lambda item: coin_flip_hit(item.label, len(item.steps)))["f1"],
        "unparsable": percent(missed.count("unparsable"), len(covered)),
        "too_long": percent(missed.count("too_long"), len(covered)),
        "coverage": {
            "scored": len(covered),
            "items": len(items),
            "unknown_ids": len(predictions) - len(covered),
        },
        "steps": _score_steps(covered, predictions),
        "contaminated_items": None if trained_on is None else len(covered) - len(unseen),
        "uncontaminated": f1(unseen) if len(unseen) < len(covered) else None,
    }


def _score_steps(items: Sequence[Item], predictions: Mapping[str, Prediction]) -> dict[str, Any] | None:
    """Of the steps up to and including each item's first error."""
    steps = [
        JudgedStep(problem_id(item.problem), position, label, *said)
        for item in items
        for position, (label, said) in enumerate(
            zip(item.step_labels, predictions[item.id].steps, strict=False)
        )
    ]
    if not steps:
        return None
    return {
        "scored": len(steps),
        "labelled": sum(len(item.step_labels) for item in items),
        **balanced_accuracy(steps),
        "by_position": by_position(steps),
        "calibration": calibration(steps),
    }


def compare_predictions(
    truths: Mapping[str, Truth], first: Mapping[str, Prediction], second: Mapping[str, Prediction]
) -> dict[str, Any]:
    """Two judges' F1 on the items that both predict, and the difference with its paired interval."""
    if not (shared := {key: truth for key, truth in truths.items() if key in first and key in second}):
        raise UserError("the two have no item in common")
    ours, theirs = (
        _by_subset(
            (subset, Outcome(said[key].first_error == label, label < 0))
            for key, (subset, label) in shared.items()
        )
        for said in (first, second)
    )
    return {
        **f1_difference(ours, theirs),
        "first": first_error_f1(ours),
        "second": first_error_f1(theirs),
        "items": len(shared),
        "unpaired": len((first.keys() | second.keys()) - shared.keys()),
    }


def _by_subset(outcomes: Iterable[tuple[str, Outcome]]) -> dict[str, list[Outcome]]:
    subsets: dict[str, list[Outcome]] = {}
    for subset, outcome in outcomes:
        subsets.setdefault(subset, []).append(outcome)
    return subsets
