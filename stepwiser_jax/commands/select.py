"""The `select` command: ranks and filters solutions that the user brings."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from typing import Any

from stepwiser_jax.commands.judge import judge_rows
from stepwiser_jax.data.solutions import Solution, read_solutions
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
    rows = list(read_solutions(file, needs=("problem", "answer") if correct else ("problem",)))
    dropped: Counter[str] = Counter()
    if correct:
        with closing(Maths({}, {})) as task:
            right = [
                each for each in rows if each.answer and task.check(each.answer, untag(each.text)).correct
            ]
        dropped["not correct"], rows = len(rows) - len(right), right
    ranked: dict[str, list[tuple[Solution, Row]]] = defaultdict(list)
    for each, judged in zip(rows, judge_rows(judge, rows, False, **asking), strict=True):
        score = None if each.fault else ranking_score(judged, by)
        found = {"status": judged["status"], "first_error": judged["first_error"], "path_score": score}
        ranked[problem_id(each.problem)].append((each, found))
    for group in ranked.values():
        group.sort(key=lambda entry: best_first(entry[1]["path_score"]))
        for rank, (each, found) in enumerate(group, 1):
            if found["path_score"] is None and (top or min_score is not None):
                dropped[each.fault or "too long to judge"] += 1
            elif min_score is not None and found["path_score"] < min_score:
                dropped["under --min-score"] += 1
            elif top and rank > top:
                dropped["past --top"] += 1
            else:
                turns = [
                    {"role": "user", "content": each.problem},
                    {"role": "assistant", "content": each.text},
                ]
                shown = {"messages": turns} if chat else each.fields
                print(json.dumps({"id": each.id, **shown, "selection": {"rank": rank, **found}}, default=str))
    log.info(f"left out: {dict(+dropped) or 'none'}")
