"""Reads solutions to judge, ProcessBench items, and predictions about them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stepwiser_jax.data.records import Record, clean, find_files, read_records
from stepwiser_jax.method.chunks import OPEN, find_chunks, segment
from stepwiser_jax.method.verdicts import first_error
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log


@dataclass(frozen=True)
class Solution:
    id: Any
    problem: str
    steps: list[str]


@dataclass(frozen=True)
class Item(Solution):
    """A solution whose first error is known."""

    subset: str
    label: int
    """The index of the first wrong step, or -1."""
    final_answer_correct: bool | None


def read_solutions(source: str) -> list[Solution]:
    """A row's id is its `id` field, or else its place from 0."""
    records = [record for file in find_files(source) for record in read_records(file)]
    if not records:
        raise UserError(f"{source} has no rows")
    return [
        Solution(record.fields.get("id", index), record.text("problem", "question"), _steps(record))
        for index, record in enumerate(records)
    ]


def read_items(source: str) -> list[Item]:
    """A row's subset is its `subset` field, or else the name of its file."""
    items: dict[str, Item] = {}
    for file in find_files(source):
        for index, record in enumerate(read_records(file)):
            steps, label = _steps(record), record.pick("label")
            if type(label) not in (int, float) or label not in range(-1, len(steps)):
                raise record.error(
                    f"label must be -1 or the index of one of the {len(steps)} steps, not {label!r}"
                )
            if not isinstance(correct := record.fields.get("final_answer_correct"), bool | None):
                raise record.error(f"final_answer_correct must be true or false, not {correct!r}")
            key = str(record.fields.get("id", f"{file.stem}-{index}"))
            if key in items:
                raise record.error(f"the id {key!r} is used twice")
            subset = str(record.fields.get("subset", file.stem))
            items[key] = Item(key, record.text("problem", "question"), steps, subset, int(label), correct)
    if not items:
        raise UserError(f"{source} has no rows")
    return list(items.values())


def read_predictions(source: str, items: Iterable[Item]) -> dict[str, int | None]:
    """The predicted first error by item id; None is a miss."""
    by_id, uneven = {item.id: item for item in items}, []
    predictions: dict[str, int | None] = {}
    for record in (record for file in find_files(source) for record in read_records(file)):
        key = str(record.pick("id"))
        if key in predictions:
            raise record.error(f"the id {key!r} is predicted twice")
        predictions[key] = _prediction(record)
        if isinstance(scores := record.fields.get("step_scores"), list) and (item := by_id.get(key)):
            # Published scores often stop at the first error, which changes no hit.
            stops_early = len(scores) < len(item.steps) and predictions[key] == item.label == -1
            uneven += [key] if stops_early or len(scores) > len(item.steps) else []
    if not predictions.keys() & by_id.keys():
        raise UserError(f"no id in {source} is in the data, whose ids look like {next(iter(by_id))!r}")
    if uneven:
        log.warning(f"{len(uneven)} rows, such as {uneven[0]!r}, lack one score per step: F1 may be wrong")
    return predictions


def _prediction(record: Record) -> int | None:
    value = record.pick("first_error", "step_scores")
    if value is None and (value := record.fields.get("step_scores")) is None:
        return None
    if record.fields.get("first_error") is not None:
        if type(value) not in (int, float) or value < -1 or value % 1:
            raise record.error(f"first_error must be a step's index, -1 or null, not {value!r:.40}")
        return int(value)
    if not isinstance(value, list) or not all(
        s is None or (type(s) in (int, float) and 0 <= s <= 1) for s in value
    ):
        raise record.error(f"step_scores must be a list of probabilities, not {value!r:.40}")
    return first_error([None if score is None else score >= 0.5 for score in value]) if value else None


def _steps(record: Record) -> list[str]:
    steps = record.pick("steps", "solution")
    if record.fields.get("steps") is None:
        text = record.text("solution")
        tagged = text.lstrip().startswith(OPEN)
        steps = [chunk.text for chunk in find_chunks([text.encode()])] if tagged else segment(text)
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise record.error(f"needs a list of one or more steps, each text, not {steps!r:.40}")
    return [clean(step) for step in steps]
