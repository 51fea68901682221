"""Judging whole solutions, with any kind of judge."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from stepwiser_jax.data.solutions import Item, Solution
from stepwiser_jax.judging.interface import Decoding, JudgeConfig, Query, Reply, StepJudge
from stepwiser_jax.method.paths import PathScore, path_scores
from stepwiser_jax.method.verdicts import Rating, first_error

SHARD = 64
"""Solutions judged together, and stored together."""


class StepJudgment(TypedDict):
    verdict: Rating | None
    score: float | None
    analysis: str
    neutral: NotRequired[float]


class Judgment(TypedDict):
    status: Literal["ok", "unparsable", "too_long"]
    first_error: int | None
    steps: list[StepJudgment]


def judge_solutions(
    judge: StepJudge,
    solutions: Sequence[Solution],
    seed: int = 0,
    temperature: float = 0.0,
    stop_at_error: bool = False,
    votes: int = 1,
) -> list[Judgment]:
    judged = judge_steps(judge, solutions, Decoding(seed, temperature, votes), stop_at_error)
    return list(map(_judgment, solutions, judged))


def judge_in_shards(judge: StepJudge, solutions: Sequence[Solution], **options: Any) -> Iterator[Judgment]:
    for start in range(0, len(solutions), SHARD):
        yield from judge_solutions(judge, solutions[start : start + SHARD], **options)


def scores_of(judgment: Mapping[str, Any]) -> dict[PathScore, float]:
    steps = judgment["steps"]
    return path_scores([step["verdict"] for step in steps], [step["score"] for step in steps])


def ranking_score(judgment: Mapping[str, Any], by: PathScore) -> float | None:
    """None for a solution that was too long to judge, which `best_first` puts last."""
    return None if judgment["status"] == "too_long" else scores_of(judgment)[by]


def best_first(score: float | None) -> float:
    """A sort key."""
    return math.inf if score is None else -score


def judge_steps(
    judge: StepJudge, solutions: Sequence[Solution], decoding: Decoding, stop_at_error: bool = False
) -> list[list[Reply]]:
    """With `stop_at_error`, steps after the first that isn't accepted are skipped, where that saves work.

    An item's labelled steps are never skipped, or late ones would be scored only where the judge did well.
    """
    judge.forget()
    at_least = (len(each.step_labels) if isinstance(each, Item) else 1 for each in solutions)
    queries = [
        Query((index, str(each.id)), each.problem, each.steps, at_least=count if stop_at_error else None)
        for index, (each, count) in enumerate(zip(solutions, at_least, strict=True))
    ]
    replies = dict(judge.judge(queries, decoding))
    return [replies[index] for index in range(len(queries))]


def votes_fault(config: JudgeConfig, temperature: float, votes: int) -> str | None:
    if votes > 1 and (config.one_pass or not temperature):
        return "several votes would all be the same: they need a generative judge, at a temperature above 0"
    return None


def describe_step(reply: Reply | None) -> StepJudgment:
    if reply is None:
        return StepJudgment(verdict=None, score=None, analysis="")
    step = StepJudgment(verdict=reply.rating, score=reply.score, analysis=reply.analysis)
    if reply.neutral is not None:
        step["neutral"] = reply.neutral
    return step


def _judgment(solution: Solution, replies: list[Reply]) -> Judgment:
    if solution.steps and not replies:
        return Judgment(
            status="too_long", first_error=None, steps=[describe_step(None) for _ in solution.steps]
        )
    error, steps = first_error([reply.verdict for reply in replies]), list(map(describe_step, replies))
    return Judgment(status="unparsable" if error is None else "ok", first_error=error, steps=steps)
