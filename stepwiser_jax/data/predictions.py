"""Reads and writes what a judge predicted about each item."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from etils import epath

from stepwiser_jax.data.records import Record, Renames
from stepwiser_jax.data.solutions import Item, by_id
from stepwiser_jax.data.sources import read_source
from stepwiser_jax.method.verdicts import first_error
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import Row, write_lines

Miss = Literal["unparsable", "too_long", "unscored"]

_FIELDS = ("first_error", "step_scores", "prediction")


class Prediction(NamedTuple):
    first_error: int | None
    """None is a miss."""
    steps: list[tuple[bool | None, float | None]]
    """Whether each step was accepted, and the chance that it is not wrong, as far as the row says."""
    miss: Miss = "unparsable"
    """Why, if it has no `first_error`."""
    forced: int = 0
    """The steps at which the judge had to be asked for its verdict."""


class Truth(NamedTuple):
    """What a saved prediction says of its item."""

    subset: str
    label: int

    @classmethod
    def of(cls, item: Item) -> "Truth":
        return cls(item.subset, item.label)


def read_predictions(
    source: str, items: Sequence[Item], renames: Renames | None = None, threshold: float | None = None
) -> dict[str, Prediction]:
    """By item id."""
    known, predictions = by_id(items), dict[str, Prediction]()
    for key, record in _by_id(source, renames, items):
        if (item := known.get(key)) is None and items and all(each.alias for each in items):
            raise record.error(f"the data has no ids, so ids must be its rows' places from 0, not {key!r}")
        if item and item.id in predictions:
            raise record.error(f"the id {key!r} is predicted twice")
        said = _read(record, item)
        if item and threshold is not None:
            if said.first_error is not None and all(chance is None for _, chance in said.steps):
                raise record.error("has no scores for --threshold to act on")
            said = at_threshold(said, item, threshold)
        predictions[item.id if item else key] = said
    if items and not predictions.keys() & known.keys():
        raise UserError(f"no id in {source} is in the data, whose ids look like {items[0].id!r}")
    if items and items[0].metric == "prm_score" and not any(each.steps for each in predictions.values()):
        raise UserError(f"PRMBench scores every step, so {source} needs step_scores, or the steps of `judge`")
    # Published scores often stop at the true first error, which changes no hit.
    short = [key for key, each in predictions.items() if each.miss == "unscored"]
    if short := [key for key in short if len(predictions[key].steps) < len(known[key].step_labels)]:
        log.warning(f"{len(short)} rows, such as {short[0]!r}, lack one score per step, and count as misses")
    return predictions


def at_threshold(said: Prediction, item: Item, threshold: float) -> Prediction:
    """A step whose chance is under `threshold` is wrong.

    Judging may have stopped at the true first error. If no step is blamed by then, the item is a miss whatever follows.
    """
    steps = [(verdict if chance is None else chance >= threshold, chance) for verdict, chance in said.steps]
    index = first_error([verdict for verdict, _ in steps])
    if index == -1 and len(steps) < len(item.steps):
        miss: Miss = (
            said.miss if said.first_error is None and (said.miss == "too_long" or not steps) else "unscored"
        )
        return Prediction(None, steps, miss, said.forced)
    return Prediction(index, steps, "too_long" if said.miss == "too_long" else "unparsable", said.forced)


def from_judgments(rows: Iterable[Row]) -> dict[str, Prediction]:
    return {row["id"]: _read(Record(row, row["id"]), None) for row in rows}


def save_predictions(path: epath.Path, items: Iterable[Item], judgments: Iterable[Row]) -> None:
    """With each item's truth, so that two such files can be compared with nothing else."""
    rows = (
        {"subset": item.subset, "label": item.label, **judgment}
        for item, judgment in zip(items, judgments, strict=True)
    )
    write_lines(path, rows)


def read_truths(source: str, renames: Renames | None = None) -> dict[str, Truth]:
    truths = {}
    for key, record in _by_id(source, renames):
        if type(record.value("label")) is not int or "subset" not in record.fields:
            raise record.error("has no subset and label; give the benchmark with --data")
        truths[key] = Truth(record.text("subset"), record.value("label"))
    return truths


def _by_id(source: str, renames: Renames | None, items: Sequence[Item] = ()) -> Iterator[tuple[str, Record]]:
    """A row needs no id if it poses the problem of the item in its place."""
    seen, renames = set(), dict(renames or {})
    names = renames.pop("id", "id"), "id"  # `judge` writes `id`, whatever the benchmark calls it.
    for at, record in enumerate(read_source(source, renames)):
        in_place = at < len(items) and str(record.fields.get("problem")).strip() == items[at].problem.strip()
        if not (key := str(record.id(at if in_place else "", names))):
            raise record.lacks("id")
        if key in seen:
            if items and items[0].metric == "prm_score":  # As among its items, the first counts.
                continue
            raise record.error(f"the id {key!r} is predicted twice")
        seen.add(key)
        yield key, record


def _read(record: Record, item: Item | None) -> Prediction:
    """From `first_error`, `step_scores` or ProcessBench's `prediction`, and from the `steps` of a judgment."""
    if not (name := next((name for name in _FIELDS if name in record.fields), None)):
        raise record.lacks(*_FIELDS)
    index = record.value("prediction" if name == "prediction" else "first_error")
    index = None if isinstance(index, float) and math.isnan(index) else index  # A table's null.
    steps, count = _steps(record, item, index is None), len(item.steps) if item else math.inf
    if len(steps) > count:
        raise record.error(f"has {len(steps)} steps or scores, and its item has {count} steps")
    if index is None and record.value("step_scores") is not None:
        if (index := first_error([verdict for verdict, _ in steps])) == -1 and len(steps) < (
            count if item else 1
        ):
            return Prediction(None, steps, "unscored" if item else "unparsable")
    elif name == "prediction" and isinstance(index, int | float) and not -1 <= index < count:
        index = None  # It is a critic's own word, which may name a step that doesn't exist.
    elif index is not None and (type(index) not in (int, float) or index % 1 or not -1 <= index < count):
        among = f" of {count}" if item else ""
        raise record.error(f"first_error must be the index of a step{among}, -1 or null, not {index!r:.40}")
    judged = record.value("steps") if steps else None
    forced = (
        sum(isinstance(step, dict) and step.get("forced") is True for step in judged)
        if isinstance(judged, list)
        else 0
    )
    miss: Miss = "too_long" if record.fields.get("status") == "too_long" else "unparsable"
    return Prediction(None if index is None else int(index), steps, miss, forced)


def _steps(record: Record, item: Item | None, needed: bool) -> list[tuple[bool | None, float | None]]:
    scores, judged = record.value("step_scores"), record.value("steps")
    if isinstance(scores, list) and all(map(_is_chance, scores)):
        return [(None if score is None else score >= 0.5, score) for score in scores]
    if needed and scores is not None:
        raise record.error(f"step_scores must be a list of probabilities, not {scores!r:.40}")
    if not (isinstance(judged, list) and all(map(_is_judged, judged))):
        return []
    for step, text in zip(judged, item.steps if item else (), strict=False):
        if str(step.get("text") or text).strip() != text.strip():
            raise record.error(f"judges another solution than the item with its id, which has {text!r:.60}")
    return [
        (step["verdict"] and step["verdict"] != "negative", _not_wrong(step["score"], step.get("neutral")))
        for step in judged
    ]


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
