"""The `select` command: ranks and filters solutions that the user brings."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from stepwiser_jax.commands.judgments import judge_rows
from stepwiser_jax.data.solutions import Solution, read_solutions
from stepwiser_jax.judging.judge import has_answer, solution_score
from stepwiser_jax.method.chunks import untag
from stepwiser_jax.method.paths import PathScore, rank
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.search.checkers import find_checker
from stepwiser_jax.store.files import Row
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.task import Task, problem_id


def select(
    judge: str,
    file: str,
    by: PathScore,
    top: int | None,
    min_score: float | None,
    correct: bool,
    chat: bool,
    task: str | None,
    fields: list[tuple[str, str]],
    **options: Any,
) -> None:
    """Problems keep their order, and each one's solutions come best first."""
    solutions = list(read_solutions(file, dict(fields), ("problem", "answer") if correct else ("problem",)))
    dropped: Counter[str] = Counter()
    if correct:
        right = _correct(solutions, find_checker(task, judge))
        dropped["not correct"], solutions = len(solutions) - len(right), right
    if unanswered := sum(not (each.fault or has_answer(each)) for each in solutions):
        log.info(f"{unanswered} solutions state no final answer, so they rank last, with scores under 0")
    with judge_rows(judge, solutions, stop_at_error=False, resume=True, **options) as judgments:
        for each, selection in _ranked(solutions, judgments, by):
            if (score := selection["path_score"]) is None and (top or min_score is not None):
                dropped["too long to judge" if selection["status"] == "too_long" else "not judged"] += 1
            elif min_score is not None and score < min_score:
                dropped["under --min-score"] += 1
            elif top and selection["rank"] > top:
                dropped["past --top"] += 1
            else:
                turns = [
                    {"role": "user", "content": each.problem},
                    {"role": "assistant", "content": each.text},
                ]
                shown = {"messages": turns} if chat else each.fields
                print(json.dumps({"id": each.id, **shown, "selection": selection}, default=str))
    log.info(f"left out: {dict(+dropped) or 'none'}")


def _correct(solutions: list[Solution], checker: Task) -> list[Solution]:
    def is_correct(each: Solution) -> bool:
        return bool(each.answer and checker.grade(each.answer, untag(each.text), each.truncated).correct)

    with closing(checker), ThreadPoolExecutor(WORKERS) as threads:
        return list(itertools.compress(solutions, threads.map(is_correct, solutions)))


def _ranked(
    solutions: list[Solution], judgments: Iterable[Row], by: PathScore
) -> Iterator[tuple[Solution, Row]]:
    groups: dict[str, list[tuple[Solution, Row]]] = defaultdict(list)
    for each, judgment in zip(solutions, judgments, strict=True):
        selection = {name: judgment[name] for name in ("status", "first_error")}
        groups[problem_id(each.problem)].append(
            (each, selection | {"path_score": solution_score(each, judgment, by)})
        )
    for group in groups.values():
        group.sort(key=lambda pair: rank(has_answer(pair[0]), pair[1]["path_score"]), reverse=True)
        yield from ((each, {"rank": at, **selection}) for at, (each, selection) in enumerate(group, 1))
