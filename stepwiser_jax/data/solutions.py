"""Reads solutions to judge, and ProcessBench items."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from stepwiser_jax.data.fields import PROBLEM, SOLUTION
from stepwiser_jax.data.limits import STEPS
from stepwiser_jax.data.problems import flatten, problem_text
from stepwiser_jax.data.records import Record, Renames, clean
from stepwiser_jax.data.sources import read_named, read_source
from stepwiser_jax.method.chunks import split_steps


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


def read_solutions(source: str, renames: Renames | None = None) -> list[Solution]:
    return [read_solution(record, index) for index, record in enumerate(read_source(source, renames))]


def read_solution(record: Record, index: int) -> Solution:
    """Its id is the row's, or else `index`."""
    flat = flatten(record)
    if flat.fields[flat.need(PROBLEM)] is None or "several_turns" in flat.fields:
        raise record.error("the problem is missing, or is a chat of several turns")
    return Solution(record.id(index), problem_text(flat), _steps(flat))


def solution_text(record: Record, solution: Solution) -> str:
    """As the row has it; or its steps, with blank lines between them."""
    flat = flatten(record)
    return flat.text(flat.need(SOLUTION)) if flat.value("steps") is None else "\n\n".join(solution.steps)


def read_items(source: str) -> list[Item]:
    """A row's subset is its `subset` field, or else the name of its file."""
    items: dict[str, Item] = {}
    rows: Counter[str] = Counter()
    for name, record in read_named(source):
        solution, label = read_solution(record, 0), record.value("label")
        if type(label) not in (int, float) or label not in range(-1, len(solution.steps)):
            raise record.error(
                f"label must be -1 or the index of one of the {len(solution.steps)} steps, not {label!r:.40}"
            )
        if (correct := record.value("final_answer_correct")) not in (None, True, False):
            raise record.error(f"final_answer_correct must be true or false, not {correct!r:.40}")
        if (key := str(record.id(f"{name}-{rows[name]}"))) in items:
            raise record.error(f"the id {key!r} is used twice")
        rows[name] += 1
        subset = str(record.fields.get("subset") or name).strip()
        items[key] = Item(
            key,
            solution.problem,
            solution.steps,
            subset,
            int(label),
            None if correct is None else bool(correct),
        )
    return list(items.values())


def _steps(record: Record) -> list[str]:
    if (steps := record.value("steps")) is None:
        if not (name := record.name_of(SOLUTION)):
            raise record.lacks("steps", "solution")
        steps = [] if record.fields[name] is None else split_steps(record.text(name))
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise record.error(f'needs a JSON list of one or more steps, such as ["a", "b"], not {steps!r:.40}')
    if len(steps) > STEPS:
        raise record.error(f"has {len(steps)} steps, and a solution may have at most {STEPS}")
    return [clean(step) for step in steps]
