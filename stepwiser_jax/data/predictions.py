"""Reads and writes what a judge predicted about each item."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from etils import epath

from stepwiser_jax.data.records import Record
from stepwiser_jax.data.solutions import Item
from stepwiser_jax.data.sources import read_source
from stepwiser_jax.method.verdicts import first_error
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import Row, write_lines


class Prediction(NamedTuple):
    first_error: int | None
    """None is a miss."""
    steps: list[tuple[bool | None, float | None]]
    """Whether each step was accepted, and the chance that it is not wrong, as far as the row says."""
    too_long: bool


class Truth(NamedTuple):
    """What a saved prediction says of its item."""

    subset: str
    label: int


def read_predictions(source: str, items: Iterable[Item]) -> dict[str, Prediction]:
    """By item id."""
    by_id, uneven = {item.id: item for item in items}, []
    predictions: dict[str, Prediction] = {}
    for key, record in _by_id(source):
        predictions[key] = _read(record)
        if isinstance(scores := record.value("step_scores"), list) and (item := by_id.get(key)):
            # Published scores often stop at the first error, which changes no hit.
            stops_early = len(scores) < len(item.steps) and predictions[key].first_error == item.label == -1
            uneven += [key] if stops_early or len(scores) > len(item.steps) else []
    if by_id and not predictions.keys() & by_id.keys():
        raise UserError(f"no id in {source} is in the data, whose ids look like {next(iter(by_id))!r}")
    if uneven:
        log.warning(f"{len(uneven)} rows, such as {uneven[0]!r}, lack one score per step: F1 may be wrong")
    return predictions


def from_judgments(rows: Iterable[Row]) -> dict[str, Prediction]:
    return {row["id"]: _read(Record(row, row["id"])) for row in rows}


def save_predictions(path: epath.Path, items: Iterable[Item], judgments: Iterable[Row]) -> None:
    """With each item's truth, so that two such files can be compared with nothing else."""
    rows = (
        {"subset": item.subset, "label": item.label, **judgment}
        for item, judgment in zip(items, judgments, strict=True)
    )
    write_lines(path, rows)


def read_truths(source: str) -> dict[str, Truth]:
    truths = {}
    for key, record in _by_id(source):
        if type(record.value("label")) is not int or "subset" not in record.fields:
            raise record.error("has no subset and label; give the benchmark with --data")
        truths[key] = Truth(record.text("subset"), record.value("label"))
    return truths


def _by_id(source: str) -> Iterator[tuple[str, Record]]:
    seen = set()
    for record in read_source(source):
        if not (key := str(record.id(""))):
            raise record.error(f"has no 'id', only {list(record.fields)}")
        if key in seen:
            raise record.error(f"the id {key!r} is predicted twice")
        seen.add(key)
        yield key, record


def _read(record: Record) -> Prediction:
    """From `first_error` or `step_scores`, and from the `steps` of a judgment."""
    record.pick("first_error", "step_scores")
    index, scores, judged = map(record.value, ("first_error", "step_scores", "steps"))
    index = None if isinstance(index, float) and math.isnan(index) else index  # A table's null.
    steps: list[tuple[bool | None, float | None]] = []
    if isinstance(scores, list) and all(map(_is_chance, scores)):
        steps = [(None if score is None else score >= 0.5, score) for score in scores]
    elif index is None and scores is not None:
        raise record.error(f"step_scores must be a list of probabilities, not {scores!r:.40}")
    if index is None:
        index = first_error([verdict for verdict, _ in steps]) if steps else None
    elif type(index) not in (int, float) or index < -1 or index % 1:
        raise record.error(f"first_error must be a step's index, -1 or null, not {index!r:.40}")
    if not steps and isinstance(judged, list) and all(map(_is_judged, judged)):
        steps = [
            (
                step["verdict"] and step["verdict"] != "negative",
                _not_wrong(step["score"], step.get("neutral")),
            )
            for step in judged
        ]
    too_long = index is None and record.fields.get("status") == "too_long"
    return Prediction(None if index is None else int(index), steps, too_long)


def _not_wrong(positive: float | None, neutral: float | None) -> float | None:
    return None if positive is None else min(1.0, positive + (neutral or 0))


def _is_judged(step: Any) -> bool:
    return (
        isinstance(step, dict)
        and step.get("verdict", "") in ("positive", "negative", "neutral", None)
        and _is_chance(step.get("score", ""))
        and _is_chance(step.get("neutral"))
    )


def _is_chance(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 <= value <= 1)
