"""Scores predicted first errors against a benchmark's labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepwiser_jax.data.solutions import Item
from stepwiser_jax.method.metrics import Outcome, coin_flip_hit, first_error_f1, percent


def score(items: Sequence[Item], predictions: Mapping[str, int | None], too_long: int = 0) -> dict[str, Any]:
    """ProcessBench's metric on the items that have a prediction. `too_long` of the null ones weren't judged.

    `f1` groups items as the official evaluator does, by whether a step is wrong. `by_final_answer` groups
    them as the StepWiser paper does, by whether the final answer is.
    """
    covered = [item for item in items if item.id in predictions]

    def f1(hit: Callable[[Item], float], flawless: Callable[[Item], bool]) -> dict[str, Any]:
        subsets: dict[str, list[Outcome]] = {}
        for item in covered:
            subsets.setdefault(item.subset, []).append(Outcome(hit(item), flawless(item)))
        return first_error_f1(subsets)

    def hit(item: Item) -> float:
        return predictions[item.id] == item.label

    answers_known = all(item.final_answer_correct is not None for item in covered)
    coin_flip = f1(lambda item: coin_flip_hit(item.label, len(item.steps)), lambda item: item.label < 0)
    return {
        **f1(hit, lambda item: item.label < 0),
        "by_final_answer": f1(hit, lambda item: bool(item.final_answer_correct)) if answers_known else None,
        "f1_coin_flip": coin_flip["f1"],
        "unparsable": percent(sum(predictions[item.id] is None for item in covered) - too_long, len(covered)),
        "too_long": percent(too_long, len(covered)),
        "coverage": {
            "scored": len(covered),
            "items": len(items),
            "unknown_ids": len(predictions) - len(covered),
        },
    }
