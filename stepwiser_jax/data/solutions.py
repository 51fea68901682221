"""Reads solutions to judge, and ProcessBench items."""

from dataclasses import dataclass
from typing import Any

from stepwiser_jax.data.records import Record, clean, find_files, read_records
from stepwiser_jax.method.chunks import OPEN, find_chunks, segment
from stepwiser_jax.runtime.errors import UserError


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

    @property
    def step_labels(self) -> list[bool]:
        """Whether each step is right, as far as that is known: up to and including the first error."""
        return [True] * len(self.steps) if self.label < 0 else [True] * self.label + [False]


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


def _steps(record: Record) -> list[str]:
    steps = record.pick("steps", "solution")
    if record.fields.get("steps") is None:
        text = record.text("solution")
        tagged = text.lstrip().startswith(OPEN)
        steps = [chunk.text for chunk in find_chunks([text.encode()])] if tagged else segment(text)
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise record.error(f"needs a list of one or more steps, each text, not {steps!r:.40}")
    return [clean(step) for step in steps]
