"""The `rerank` command: how well each way to pick among samples does, on samples that the user brings."""

import json
from collections import Counter
from contextlib import closing
from typing import Any

from stepwiser_jax.commands.judgments import judge_rows
from stepwiser_jax.data.samples import read_samples
from stepwiser_jax.method.paths import PathScore, path_score
from stepwiser_jax.report.curves import describe_curves
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.search.checkers import find_checker
from stepwiser_jax.search.curves import curves, usual_sizes
from stepwiser_jax.search.pools import by_problem, check, pools_of
from stepwiser_jax.search.scores import Scores


def rerank(
    file: str,
    judge: str | None,
    scores: str | None,
    grades: str | None,
    regrade: bool,
    by: PathScore | None,
    sizes: list[int] | None,
    task: str | None,
    as_json: bool,
    fields: list[tuple[str, str]],
    **options: Any,
) -> None:
    given = [name for name, value in options.items() if value and (name, value) != ("votes", 1)]
    if given and not judge:
        raise UserError(f"--{given[0].replace('_', '-')} needs --judge")
    read, grades = read_samples(file, dict(fields), scores, grades, regrade)
    with closing(find_checker(task, judge)) as checker:
        problems, left_out = by_problem(read, checker)
        samples, counts = [each for problem in problems for each in problem], list(map(len, problems))
        if sizes and max(sizes) > max(counts):
            raise UserError(f"--sizes asks for {max(sizes)} samples, and no problem has over {max(counts)}")
        scored = Scores.stored(samples, by or "min") if scores else None
        if by and not judge and not (scored and scored.by):
            raise UserError("--by needs --judge, or --scores with a score for each step")
        checked = check(problems, checker)

    def show(scored: Scores | None) -> None:
        if scored and all(value is None for value in scored.values):
            raise UserError(f"none of the {len(samples)} samples got a score from {judge or scores!r}")
        report = {
            "problems": len(problems),
            "samples": len(samples),
            "left_out": left_out,
            "grades": Counter(each.status for problem in checked for each in problem),
            "graded_by": grades,
            "disputed": sum(each.disputed for problem in checked for each in problem),
            "unscored": scored and scored.values.count(None),
            "path_score": scored and scored.by,
            "scale": scored and scored.scale,
            "methods": curves(
                pools_of(checked, scored), sorted({*(sizes or usual_sizes(counts))}), bool(scored)
            ),
        }
        print(json.dumps(report) if as_json else describe_curves(report))

    if judge:
        solutions, by = [each.solution for each in samples], by or "min"
        with judge_rows(judge, solutions, stop_at_error=False, resume=True, **options) as rows:
            show(
                Scores.of_paths([path_score(row["steps"], by) if row["steps"] else None for row in rows], by)
            )
    else:
        show(scored)
