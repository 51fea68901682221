"""Reads many samples a problem, with the scores and grades that are stored beside them."""

import math
import reprlib
from decimal import Decimal
from typing import Any, NamedTuple

from stepwiser_jax.data.records import Record, Renames
from stepwiser_jax.data.solutions import Needs, Solution, read_by_row
from stepwiser_jax.runtime.errors import UserError

_GRADES = ("is_correct", "correct", "score")

Rows = list[tuple[Record, list[Solution]]]


class Sample(NamedTuple):
    solution: Solution
    scores: list[float | None]
    """One for the whole solution, one for each step, or none."""
    correct: bool | None
    """Its stored grade."""


def read_samples(
    source: str, renames: Renames, scores: str | None, grades: str | None, regrade: bool
) -> tuple[list[Sample], str | None]:
    """`scores` and `grades` name fields, and with the latter a row needs no reference answer.

    Unless told to `regrade`, it also finds grades under their usual names. Gives the name that they had.
    """
    needs: Needs = ("problem",) if grades else ("problem", "answer")
    rows = [(row, solutions) for _, row, solutions in read_by_row(source, renames, needs)]
    if not (grades or regrade):
        grades = next((name for name in _GRADES if name != scores and _are_flags(rows, name)), None)
    samples = [
        Sample(solution, _scores(row, scores, score), _grade(row, grades, grade) if grades else None)
        for row, own in rows
        for solution, score, grade in zip(
            own, _stored(row, own, scores), _stored(row, own, grades), strict=True
        )
    ]
    return samples, grades


def _are_flags(rows: Rows, name: str) -> bool:
    try:
        return all(isinstance(_bare(value), bool) for row, own in rows for value in _stored(row, own, name))
    except UserError:
        return False


def _grade(row: Record, name: str, value: Any) -> bool:
    if (value := _bare(value)) not in (True, False):
        raise row.error(f"{name!r} must be true or false, not {reprlib.repr(value)}")
    return bool(value)


def _scores(row: Record, name: str | None, value: Any) -> list[float | None]:
    listed = value if isinstance(value := _bare(value), list) else [] if value is None else [value]
    return [_number(row, name, _bare(each)) for each in listed]


def _stored(row: Record, solutions: list[Solution], name: str | None) -> list[Any]:
    """For each solution: the row's field, its entry in the row's list, or the field of its own object."""
    if name is None:
        return [None] * len(solutions)
    try:
        value = _parsed(row.at(name))
    except UserError:
        return [_parsed(Record(dict(each.fields), row.place).at(name)) for each in solutions]
    if len(solutions) == 1 or value is None:
        return [value] * len(solutions)
    if not isinstance(value, list) or len(value) != len(solutions):
        raise row.error(
            f"{name!r} must have an entry for each of the {len(solutions)} responses, not {reprlib.repr(value)}"
        )
    return value


def _parsed(value: Any) -> Any:
    return Record({"value": value}, "").value("value")


def _bare(value: Any) -> Any:
    """A reward model's output often keeps an axis of length 1."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return _parsed(value)


def _number(row: Record, name: str | None, value: Any) -> float | None:
    if value in (None, "nan") or (isinstance(value, float) and math.isnan(value)):
        return None
    if not isinstance(value, int | float | Decimal) or not -1e300 < value < 1e300:
        raise row.error(f"{name!r} must hold finite numbers, or null for no score, not {reprlib.repr(value)}")
    return float(value)
