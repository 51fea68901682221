"""Makes a user's samples ready to be picked among: grouped by problem, graded, and with equal answers spelt alike."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from stepwiser_jax.data.samples import Sample
from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.judge import has_answer
from stepwiser_jax.method.answers import final_answer, implied_answer
from stepwiser_jax.method.chunks import untag
from stepwiser_jax.method.paths import rank
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import progress
from stepwiser_jax.search.curves import Pool
from stepwiser_jax.search.picking import Candidate, canonical_answers
from stepwiser_jax.search.scores import Scores
from stepwiser_jax.tasks.maths import Maths
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.references import usable_reference
from stepwiser_jax.tasks.task import Status, Task, problem_id


class Checked(NamedTuple):
    status: Status
    """By its stored grade, if it has one."""
    disputed: bool
    """Whether the checker differs from that grade."""
    answer: str | None
    stated: bool
    """Whether it states its answer, and doesn't merely end on a value."""


def by_problem(samples: Iterable[Sample], checker: Task) -> tuple[list[list[Sample]], dict[str, int]]:
    """Also counts the samples that can't be graded. One that is empty or cut off stays, as a wrong one."""
    usable = functools.cache(usable_reference) if isinstance(checker, Maths) else bool
    problems, left_out = defaultdict(list), Counter[str]()
    for sample in samples:
        problem, answer = sample.solution.problem, sample.solution.answer
        if not problem.strip():
            left_out["no_problem"] += 1
        elif sample.correct is None and not (answer and usable(answer)):
            left_out["no_reference"] += 1
        else:
            problems[problem_id(problem), answer].append(sample)
    if not problems:
        raise UserError(f"no sample has both a problem and an answer to check it by: {dict(left_out)}")
    return list(problems.values()), left_out


def check(problems: Sequence[Sequence[Sample]], checker: Task) -> list[list[Checked]]:
    def check_sample(sample: Sample, answer: str | None) -> Checked:
        each, stored = sample.solution, sample.correct
        ours = checker.grade(each.answer, untag(each.text), each.truncated) if each.answer else None
        if ours and stored in (None, ours.correct):
            return Checked(ours.status, False, answer, has_answer(each))
        return Checked("correct" if stored else "incorrect", bool(ours), answer, has_answer(each))

    def check_problem(problem: Sequence[Sample]) -> list[Checked]:
        answers = canonical_answers([_answer(each.solution) for each in problem], checker.same_answer)
        return list(map(check_sample, problem, answers))

    checked = []
    with ThreadPoolExecutor(WORKERS) as threads, progress("check", len(problems), "problem") as advance:
        for each in threads.map(check_problem, problems):
            checked.append(each)
            advance(1)
    return checked


def pools_of(problems: Sequence[Sequence[Checked]], scored: Scores | None) -> list[Pool]:
    """`scored` has the samples of one problem after another."""
    scores = zip(scored.values, scored.weights, strict=True) if scored else itertools.repeat((None, 0.0))

    def candidate(sample: Checked) -> Candidate:
        score, weight = next(scores)
        return Candidate(sample.answer, rank(sample.stated, score), weight)

    return [
        Pool(list(map(candidate, problem)), [each.status == "correct" for each in problem])
        for problem in problems
    ]


def _answer(solution: Solution) -> str | None:
    """Other people's policies need not box it."""
    text = untag(solution.text)
    return None if solution.truncated else final_answer(text) or implied_answer(text)
