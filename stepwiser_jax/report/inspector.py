"""The solutions that the step inspector shows: an even sample of each kind, within a budget of bytes."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from stepwiser_jax.report.formulas import with_formulas
from stepwiser_jax.report.stored import Run
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder

_BYTES = 14_000_000
"""For all the views of a page."""
_SOLUTIONS, _SHARDS, _CHARACTERS = 2000, 32, 8000

T = TypeVar("T")
View = dict[str, Any]


def views(runs: Sequence[Run]) -> list[View]:
    found = [(run, *view) for run in runs for view in _views(run)]
    return [
        _view(f"{run.name}: {title}" if len(runs) > 1 else title, total, solutions, _BYTES // len(found))
        for run, title, total, solutions in found
    ]


def as_script(values: Any) -> str:
    """JSON that can't end the script element that holds it."""
    return json.dumps(values, separators=(",", ":")).replace("<", "\\u003c")


def sample(folder: Folder, prefix: str) -> list[Row]:
    """Evenly spaced rows of evenly spaced shards."""
    names = _spaced(folder.names(prefix), _SHARDS)
    tables = map(folder.table, names)
    return (
        [
            row
            for table in tables
            for row in table.take(_spaced(range(len(table)), _SOLUTIONS // len(names))).to_pylist()
        ]
        if names
        else []
    )


def _spaced(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]


def _view(title: str, total: str, solutions: list[Row], budget: int) -> View:
    """Takes the solutions in strides, so that those that fit the budget are spread evenly too."""
    kept = {}
    for at in sorted(range(len(solutions)), key=lambda at: f"{at:032b}"[::-1]):
        shown = _readable(solutions[at])
        if (size := len(as_script(shown))) > budget:
            break
        kept[at], budget = shown, budget - size
    steps = sum(len(each["steps"]) for each in kept.values())
    note = f"Holds {len(kept):,} solutions with {steps:,} chunks, {total}."
    return {"title": title, "note": note, "solutions": [kept[at] for at in sorted(kept)]}


def _readable(values: Row) -> Row:
    """Drops what is unknown, and sets formulas."""

    def convert(key: str, value: Any) -> Any:
        if key in ("problem", "text", "analysis"):
            cut = f" [{len(value) - _CHARACTERS:,} more characters]" if len(value) > _CHARACTERS else ""
            return with_formulas(value[:_CHARACTERS] + cut)
        return (
            list(map(_readable, value))
            if key == "steps"
            else round(value, 3)
            if isinstance(value, float)
            else value
        )

    return {key: convert(key, value) for key, value in values.items() if value not in (None, "")}


def _views(run: Run) -> Iterator[tuple[str, str, list[Row]]]:
    """Each with its title, and the end of a sentence that says what it is drawn from."""
    folders, s = run.folders, run.summaries
    if "label" in s:
        judged = list(folders["train_judge"].rows("judged")) if "train_judge" in s else []
        first = itertools.islice(folders["label"].rows("solutions-validation"), len(judged))
        if judged:
            total = f"from the start of the validation split, which has {s['label']['validation']['labels']:,} labels"
            yield "Validation labels and the judge", total, list(map(_labelled, first, judged))
        total = f"sampled evenly from the training split, which has {s['label']['train']['labels']:,} labels"
        yield (
            "Training labels",
            total,
            [_labelled(row, {"steps": []}) for row in sample(folders["label"], "solutions-train")],
        )
    if "evaluate" in s:
        items = list(
            zip(
                folders["evaluate"].table("items").to_pylist(), folders["evaluate"].rows("after"), strict=True
            )
        )
        total = f"sampled evenly from {len(items):,} evaluation items. Judging stops past the first error"
        yield "Evaluation", total, [_evaluated(*pair) for pair in _spaced(items, _SOLUTIONS)]
    if "search" in s:
        total = f"rejected ones included, sampled evenly from {s['search']['problems']:,} problems"
        yield "Chunk-reset search", total, list(map(_searched, sample(folders["search"], "solutions")))


def _labelled(row: Row, judgment: Row) -> Row:
    steps = _steps(row["chunks"], row["first_error"], judgment["steps"])
    for at, step in enumerate(steps):
        step["before"], step["after"] = (*row["q"][at : at + 2], None, None)[:2]
    for at, (step, label) in enumerate(zip(steps, row["labels"], strict=False)):
        step["label"] = None if label is None else "neutral" if at in row["neutral"] else _side(label)
    return {
        "id": row["id"],
        "problem": row["problem"],
        "about": judgment.get("status") == "too_long" and "too long for the judge",
        "steps": steps,
    }


def _evaluated(item: Row, judgment: Row) -> Row:
    hit = "hit" if judgment["first_error"] == item["label"] else "miss"
    about = f"{item['subset']}: {hit}" + ("" if judgment["status"] == "ok" else f" ({judgment['status']})")
    return {
        "id": item["id"],
        "problem": item["problem"],
        "about": about,
        "steps": _steps(item["chunks"], item["label"], judgment["steps"]),
    }


def _searched(row: Row) -> Row:
    steps = [
        {
            "at": attempt["chunk"],
            "text": attempt["text"] or "(ends with no answer)",
            "fate": "accepted"
            if attempt["accepted"]
            else "kept as the best"
            if attempt["kept"]
            else "rejected",
            "score": attempt["score"],
            "analysis": attempt["analysis"],
        }
        for attempt in row["attempts"]
        if attempt["text"] or not attempt["accepted"]
    ]
    about = f"chunk-reset: {row['chunk_reset']['status']}; plain sampling: {row['plain']['status']}"
    return {"id": row["id"], "problem": row["problem"], "about": about, "steps": steps}


def _steps(chunks: list[str], first_error: int | None, judged: Iterable[Row]) -> list[Row]:
    steps: list[Row] = [{"at": at, "text": text} for at, text in enumerate(chunks)]
    for at, step in enumerate(steps):
        known = first_error is not None and (first_error < 0 or at <= first_error)
        step["gold"] = _side(at != first_error) if known else None
    for step, said in zip(steps, judged, strict=False):
        step |= {"verdict": said["verdict"] or "none", "score": said["score"], "analysis": said["analysis"]}
    return steps


def _side(positive: bool) -> str:
    return "positive" if positive else "negative"
