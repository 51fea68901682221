"""The commands that read and grade files. They load no model, and stream."""

import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from stepwiser_jax.data.answers import MANGLED, answer_text, read_answer
from stepwiser_jax.data.cleaning import Cleaner
from stepwiser_jax.data.fields import RESPONSE
from stepwiser_jax.data.problems import read_problem_ids, read_problems
from stepwiser_jax.data.records import Record
from stepwiser_jax.data.sources import read_source
from stepwiser_jax.method.chunks import untag
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.tasks.maths import Maths
from stepwiser_jax.tasks.pool import WORKERS

_NAMED = 5
"""Dropped rows of each kind whose place is shown."""
_BATCH = 1024


def data(file: str, fields: list[tuple[str, str]], exclude: list[str], dropped: bool) -> None:
    cleaner, kept = Cleaner(maths=True, excluded=set().union(*map(read_problem_ids, exclude))), 0
    for posed in read_problems(file, dict(fields)):
        if not (row := cleaner.drop(posed)):
            kept += 1
        elif cleaner.counts[row["reason"]] <= _NAMED:
            log.info(f"dropped {posed.place}: {row['reason']}")
        if bool(row) == dropped:
            problem = posed.problem
            shown = row or {"id": posed.id, "problem": problem.text, "answer": problem.answer}
            print(json.dumps(shown | {"solution": problem.solution, "split": posed.split}, default=str))
    counts = f"dropped {cleaner.counts.total()}" + (f": {dict(cleaner.counts)}" if cleaner.counts else "")
    if not kept and not dropped:
        raise UserError(
            f"{file} has no usable problem; {counts}. --dropped shows the rows, and --field names other fields."
        )
    log.info(f"kept {kept} problems; {counts}")


def grade(file: str, fields: list[tuple[str, str]], seconds: float) -> None:
    rows = (_gradable(record, index) for index, record in enumerate(read_source(file, dict(fields))))
    statuses: Counter[str] = Counter()
    with closing(Maths({}, {}, seconds)) as task, ThreadPoolExecutor(WORKERS) as checkers:

        def check(row: tuple[Any, str, str, bool]) -> dict[str, Any]:
            key, answer, response, truncated = row
            if not answer or MANGLED in answer:
                return {"id": key, "correct": None, "extracted": None, "status": "no_reference"}
            found = task.grade(answer, response, truncated)
            return {"id": key, "correct": found.correct, "extracted": found.extracted, "status": found.status}

        while batch := list(itertools.islice(rows, _BATCH)):
            for result in checkers.map(check, batch):
                statuses[result["status"]] += 1
                print(json.dumps(result, default=str))
    log.info(f"graded {statuses.total()} rows: {dict(statuses)}")


def _gradable(record: Record, index: int) -> tuple[Any, str, str, bool]:
    if (response := record.fields[name := record.need(RESPONSE)]) is None:
        log.warning(f"{record.place}: the response is blank, and counts as no answer")
    text = (
        ""
        if response is None
        else answer_text(record, name)
        if type(response) in (int, float)
        else record.text(name)
    )
    truncated = record.value("truncated") in (True, 1) or record.fields.get("finish_reason") == "length"
    return record.id(index), read_answer(record), untag(text), truncated
