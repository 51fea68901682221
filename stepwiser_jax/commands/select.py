"""The `select` command: ranks and filters solutions that the user brings."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from typing import Any

from stepwiser_jax.commands.judge import judge_rows
from stepwiser_jax.data.answers import read_answer
from stepwiser_jax.data.records import Record
from stepwiser_jax.data.solutions import Solution, read_solution, solution_text
from stepwiser_jax.data.sources import read_source
from stepwiser_jax.judging.judge import best_first, ranking_score
from stepwiser_jax.method.chunks import untag
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import Row
from stepwiser_jax.tasks.maths import Maths
from stepwiser_jax.tasks.task import problem_id


def select(
    judge: str,
    file: str,
    by: PathScore,
    top: int | None,
    min_score: float | None,
    correct: bool,
    chat: bool,
    **asking: Any,
) -> None:
    """Problems keep their order, and each one's solutions come best first. One too long to judge comes last."""
    rows = [(record, read_solution(record, index)) for index, record in enumerate(read_source(file))]
    dropped: Counter[str] = Counter()
    if correct:
        with closing(Maths({}, {})) as task:
            right = [
                (record, each)
                for record, each in rows
                if task.check(read_answer(record), untag(solution_text(record, each))).correct
            ]
        dropped["not correct"], rows = len(rows) - len(right), right
    ranked: dict[str, list[tuple[Record, Solution, Row]]] = defaultdict(list)
    for (record, each), judged in zip(
        rows, judge_rows(judge, [each for _, each in rows], False, **asking), strict=True
    ):
        score = ranking_score(judged, by)
        found = {"status": judged["status"], "first_error": judged["first_error"], "path_score": score}
        ranked[problem_id(each.problem)].append((record, each, found))
    for group in ranked.values():
        group.sort(key=lambda entry: best_first(entry[2]["path_score"]))
        for rank, (record, each, found) in enumerate(group, 1):
            if found["path_score"] is None and (top or min_score is not None):
                dropped["too long to judge"] += 1
            elif min_score is not None and found["path_score"] < min_score:
                dropped["under --min-score"] += 1
            elif top and rank > top:
                dropped["past --top"] += 1
            else:
                turns = [
                    {"role": "user", "content": each.problem},
                    {"role": "assistant", "content": solution_text(record, each)},
                ]
                shown = {"messages": turns} if chat else record.fields
                print(json.dumps({"id": each.id, **shown, "selection": {"rank": rank, **found}}, default=str))
    log.info(f"left out: {dict(+dropped) or 'none'}")
