"""Recognises the problem, answer and worked solution in a row of any of the usual shapes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from stepwiser_jax.data.answers import answer_in, answer_text, only_box, split_answer
from stepwiser_jax.data.chats import is_chat, read_chat
from stepwiser_jax.data.fields import ANSWER, ID, PROBLEM, SOLUTION
from stepwiser_jax.data.rated import read_rated
from stepwiser_jax.data.records import Record, Renames
from stepwiser_jax.data.shapes import MASK, flatten
from stepwiser_jax.data.sources import read_splits
from stepwiser_jax.data.table_rows import Cell
from stepwiser_jax.method.verdicts import BOX, last_box
from stepwiser_jax.runtime.progress import warn_once
from stepwiser_jax.tasks.task import Problem, Split


class Entry(NamedTuple):
    """A problem as a file has it."""

    split: Split
    problem: Problem
    id: Any = None
    """The row's own, or else its place from 0."""
    place: str | None = None
    inferred: bool = False
    """Whether the answer was taken from the solution."""
    fault: str | None = None
    """Why it is no problem to pose, if reading it shows that."""


def read_problems(source: str, renames: Renames | None = None) -> Iterator[Entry]:
    """A table's totals and remarks come last, so that they are counted among the dropped rows."""
    notes: list[Entry] = []

    def on_note(place: str, note: str) -> None:
        notes.append(Entry("train", Problem(note, ""), place=place, fault="note"))

    for index, (split, row) in enumerate(read_splits(source, renames, on_note)):
        record = flatten(row)
        if not (name := _answer_name(record)) and not record.name_of(SOLUTION):
            record.need(PROBLEM)
            raise record.lacks(*ANSWER.usual, "solution")
        _warn_of_rivals(row, renames or {})
        problem = _problem(record, name)
        yield Entry(
            split, problem, row.id(index, ID.usual), row.place, not name, _fault(record, problem.text)
        )
    yield from notes


def _fault(record: Record, text: str) -> str | None:
    if "several_turns" in record.fields:
        return "several_turns"
    masks = [int(index) for index in MASK.findall(text)]
    return "masked_numbers" if 0 in masks or (masks and "numbers" in record.fields) else None


def read_questions(source: str, renames: Renames | None = None) -> list[tuple[Any, Problem]]:
    """Each row's id and problem, which need have no answer."""
    found = []
    for index, (_, row) in enumerate(read_splits(source, renames)):
        record = flatten(row)
        if not (problem := _problem(record, _answer_name(record))).text or "several_turns" in record.fields:
            raise record.error("the problem is empty, or is a chat of several turns")
        found.append((row.id(index, ID.usual), problem))
    return found


def read_problem_texts(source: str) -> set[str]:
    """Of a file of problems, solutions or labelled steps."""
    texts: set[str] = set()
    for _, record in read_splits(source):
        rated = {"input", "label"} <= record.fields.keys() and not record.fields.keys() & set(PROBLEM.usual)
        texts.update(
            [each.problem for each in read_rated(record)] if rated else [problem_text(flatten(record))]
        )
    return texts


def problem_text(record: Record) -> str:
    """Of a flattened row."""
    name = record.need(PROBLEM)
    text = "" if record.fields[name] is None else record.text(name)
    return text.strip() if isinstance(record.fields[name], Cell) else text


def reference(record: Record, gold: bool) -> str:
    """The answer of a flattened row; empty if it has none. With `gold`, its `solution` may give it."""
    if name := record.name_of(ANSWER):
        return split_answer(answer_text(record, name))[1]
    return answer_in(_worked(record, "solution") or "")[1] if gold else ""


def _warn_of_rivals(record: Record, renames: Renames) -> None:
    for first, second in (field.usual for field in (PROBLEM, ANSWER)):
        one, other = record.fields.get(first), record.fields.get(second)
        if None not in (one, other) and str(one) != str(other) and first not in renames:
            warn_once(
                f"the fields {first!r} and {second!r} differ, and {first!r} is read; see --field and task.fields"
            )


def _answer_name(record: Record) -> str | None:
    """A boxed solution is surer than a field such as `reference`, which may as well hold a citation."""
    solution = record.fields.get("solution")
    if record.fields.keys() & set(ANSWER.usual) or not (isinstance(solution, str) and only_box(solution)):
        return record.name_of(ANSWER)
    if unread := [name for name in ANSWER.others if name in record.fields]:
        warn_once(
            f"answers are read from the solutions' boxes, and not from {unread}; see --field and task.fields"
        )
    return None


def _problem(record: Record, answer_name: str | None) -> Problem:
    # Beside an answer, a `response` is more likely a model's attempt than a worked solution.
    name = "solution" if answer_name else record.name_of(SOLUTION)
    solution = _worked(record, name) if name else None
    if answer_name:
        worked, answer = split_answer(answer_text(record, answer_name))
        solution = solution or worked
    else:
        solution, answer = answer_in(solution or "")
    return with_answer(problem_text(record), answer, solution)


def _worked(record: Record, name: str) -> str | None:
    """Of several worked solutions, the first."""
    if (listed := record.listed(name)) is not None:
        first = read_chat(record, listed).reply if is_chat(listed) else next(iter(listed), None)
        record = Record({name: first}, record.place)
    return None if record.fields.get(name) is None else record.text(name)


def with_answer(text: str, answer: str, solution: str | None) -> Problem:
    """A solution that has no box gets a last line with one."""
    if solution and not last_box(solution):
        gap = "\n\n" if "\n\n" in solution else "\n"
        solution = f"{solution.rstrip()}{gap}The answer is {BOX}{answer}}}."
    return Problem(text.strip(), answer, solution or None)
