"""Reads solutions. Every command that grades, judges or labels a row reads it here."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from stepwiser_jax.data.benchmarks import Metric, metric_of, read_labels, with_usual_names
from stepwiser_jax.data.fields import ANSWER, PROBLEM, RESPONSE
from stepwiser_jax.data.limits import STEPS
from stepwiser_jax.data.problems import problem_text, reference
from stepwiser_jax.data.records import Record, Renames
from stepwiser_jax.data.responses import Response, has_response, read_responses
from stepwiser_jax.data.shapes import flatten
from stepwiser_jax.data.sources import read_named
from stepwiser_jax.method.traces import split_steps
from stepwiser_jax.runtime.errors import UserError

Fault = Literal["empty", "no_problem", "several_turns", "too_many_steps"]
Needs = tuple[Literal["problem", "answer"], ...]

_LOOK_AHEAD = 100
"""A field that none of this many first rows has is missing from the file, and not just from a row."""


@dataclass(frozen=True)
class Solution:
    id: Any
    problem: str
    steps: list[str]
    _: KW_ONLY
    text: str = ""
    """The whole response; by default, the steps with blank lines between them."""
    answer: str | None = None
    """The reference."""
    truncated: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The row as read. Of a list of responses, it keeps only this one."""
    fault: Fault | None = None
    """Why it can't be judged or labelled. It then has no steps."""

    def __post_init__(self) -> None:
        if not self.text:
            object.__setattr__(self, "text", "\n\n".join(self.steps))


@dataclass(frozen=True)
class Item(Solution):
    """A solution whose first error is known."""

    subset: str
    label: int
    """The index of the first wrong step, or -1."""
    final_answer_correct: bool | None
    alias: str | None = field(default=None, compare=False)
    """For a row with no id, another by which predictions may name it: its file's name and its place there."""
    metric: Metric = "f1"
    """Its benchmark's."""
    later_errors: tuple[int, ...] | None = None
    """The wrong steps after the first, if every step is labelled."""

    @property
    def step_labels(self) -> list[bool]:
        """Whether each step is right, as far as that is known: usually up to and including the first error."""
        known = self.label + 1 if self.label >= 0 and self.later_errors is None else len(self.steps)
        return [at != self.label and at not in (self.later_errors or ()) for at in range(known)]

    def identity(self) -> tuple[Any, ...]:
        """What a score rests on. Stored fingerprints hold it."""
        usual = self.id, self.problem, self.steps, self.subset, self.label, self.final_answer_correct
        return usual if self.metric == "f1" else (*usual, self.metric, self.later_errors)


def by_id(items: Collection[Item]) -> dict[str, Item]:
    """Each item under every id that a prediction may give it."""
    return {item.alias: item for item in items if item.alias} | {item.id: item for item in items}


def read_solutions(
    source: str, renames: Renames | None = None, needs: Needs = ("problem",)
) -> Iterator[Solution]:
    """One for each response of each row. Its id is the row's, or else the row's place from 0; `ID/0`, `ID/1`
    and so on tell a row's several responses apart.

    A file that lacks what the caller `needs`, or has it in a form that can't be read, is refused. A caller
    that needs no problem judges nothing, so its responses are not cut into steps.
    """
    return (
        solution for _, _, solutions in read_by_row(source, renames or {}, needs) for solution in solutions
    )


def read_items(source: str, renames: Renames | None = None) -> list[Item]:
    """A row's subset is its `subset` field, or else the name of its file.

    An item that can't be judged is refused, since a score without it would not be the benchmark's.
    """
    items: dict[str, Item] = {}
    rows: Counter[str] = Counter()
    for name, record, (solution, *others) in read_by_row(source, renames or {}, ("problem",)):
        if solution.fault or others:
            raise record.error(f"is no item of a benchmark: {solution.fault or 'it has several responses'}")
        metric, (wrong, correct) = metric_of(record), read_labels(record, len(solution.steps))
        if items and metric != next(iter(items.values())).metric:
            raise record.error("is of another benchmark than the rows before it; score one at a time")
        if (key := str(solution.id)) in items:
            if (
                metric == "prm_score"
            ):  # Five published ids occur twice, and the official code takes the first.
                continue
            raise record.error(f"the id {key!r} is used twice")
        items[key] = Item(
            key,
            solution.problem,
            solution.steps,
            str(record.fields.get("subset") or name).strip(),
            wrong[0] if wrong else -1,
            correct,
            f"{name}-{rows[name]}" if record.id(None) is None else None,
            metric,
            wrong[1:] if metric == "prm_score" else None,
        )
        rows[name] += 1
    # A subset that is once spelt another way would count as one more in the mean F1.
    spellings = Counter(item.subset for item in items.values()).most_common()
    usual = {_plain(name): name for name, _ in reversed(spellings)}
    return [replace(item, subset=usual[_plain(item.subset)]) for item in items.values()]


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def read_by_row(source: str, renames: Renames, needs: Needs) -> Iterator[tuple[str, Record, list[Solution]]]:
    """Each row, between its file's name and its solutions."""
    rows: Iterator[tuple[str, Record]] = (
        (name, with_usual_names(row, renames)) for name, row in read_named(source, renames)
    )
    rows = _having(rows, has_response, "steps", "response", "solution")
    if "problem" in needs:
        rows = _having(rows, lambda row: flatten(row).name_of(PROBLEM), *PROBLEM.usual)
    if "answer" in needs:
        rows = _having(
            rows, lambda row: flatten(row).has(ANSWER) or _answer(flatten(row), renames, ()), *ANSWER.usual
        )
    gold = False  # Once a row has a response beside its `solution`, a row without one has lost it.
    for index, (name, row) in enumerate(rows):
        gold = gold or ("solution" in row.fields and row.has(RESPONSE))
        yield name, row, solutions_in(row, index, renames, needs, gold)


def solutions_in(
    row: Record, index: int, renames: Renames, needs: Needs = ("problem",), gold: bool = False
) -> list[Solution]:
    """One for each response of the row at `index`. With `gold`, its `solution` is known not to be one."""
    flat = flatten(row)
    problem = _unless_needed(problem_text, flat, "problem" in needs and flat.has(PROBLEM)) or ""
    answer, responses = _answer(flat, renames, needs), read_responses(row, flat, renames, gold)
    solutions = []
    for at, response in enumerate(responses):
        key = f"{row.id(index)}/{at}" if len(responses) > 1 else row.id(index)
        steps = response.steps or (split_steps(response.text) if "problem" in needs else [response.text])
        fault = _fault(problem, steps, response, flat)
        own_id = {"id": key} if len(responses) > 1 else {}
        solutions.append(
            Solution(
                key,
                problem,
                [] if fault else steps,
                text=response.text,
                answer=answer,
                truncated=response.truncated,
                fields={**row.fields, **response.fields, **own_id},
                fault=fault,
            )
        )
    return solutions


def _fault(problem: str, steps: list[str], response: Response, flat: Record) -> Fault | None:
    if response.several_turns or "several_turns" in flat.fields:
        return "several_turns"
    if not any(map(str.strip, steps)):
        return "empty"
    if len(steps) > STEPS:
        return "too_many_steps"
    return None if problem.strip() else "no_problem"


def _answer(row: Record, renames: Renames, needs: Needs) -> str | None:
    gold = row.has(RESPONSE) and "solution" not in renames
    return _unless_needed(lambda row: reference(row, gold), row, "answer" in needs) or None


def _unless_needed(read: Callable[[Record], Any], row: Record, needed: bool) -> Any:
    """A field that a command doesn't use can't end it."""
    try:
        return read(row)
    except UserError:
        if needed:
            raise
        return None


def _having(
    rows: Iterator[tuple[str, Record]], has: Callable[[Record], Any], *names: str
) -> Iterator[tuple[str, Record]]:
    first = []
    for name, row in itertools.islice(rows, _LOOK_AHEAD):
        first.append((name, row))
        if has(row):
            return itertools.chain(first, rows)
    raise first[0][1].lacks(*names)
