"""Judging whole solutions, with any kind of judge."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal, NotRequired, TypedDict

from stepwiser_jax.data.solutions import Item, Solution
from stepwiser_jax.judging.interface import JudgeConfig, Key, Reply, StepJudge
from stepwiser_jax.judging.polls import Polls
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
    judge: StepJudge, solutions: Sequence[Solution], *asking: Any, **more: Any
) -> list[Judgment]:
    """Takes the arguments of `judge_steps`."""
    return [
        _too_long(len(solution.steps)) if replies is None else _judgment(replies)
        for solution, replies in zip(solutions, judge_steps(judge, solutions, *asking, **more), strict=True)
    ]


def judge_in_shards(judge: StepJudge, solutions: Sequence[Solution], **asking: Any) -> Iterator[Judgment]:
    for start in range(0, len(solutions), SHARD):
        yield from judge_solutions(judge, solutions[start : start + SHARD], **asking)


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
    judge: StepJudge,
    solutions: Sequence[Solution],
    seed: int = 0,
    temperature: float = 0.0,
    stop_at_error: bool = False,
    votes: int = 1,
) -> list[list[Reply] | None]:
    """A reply to each step, or None for a solution that doesn't fit the judge's context.

    With `stop_at_error`, steps after the first that isn't accepted are skipped, where that saves work.
    An item's labelled steps are never skipped, or late ones would be scored only where the judge did well.
    """
    judge.forget()
    prompts = [_prompts(judge, solution) for solution in solutions]
    fits = [len(asked) == len(solution.steps) for asked, solution in zip(prompts, solutions, strict=True)]
    at_once = [
        (len(each.step_labels) if isinstance(each, Item) else 1)
        if stop_at_error and not judge.config.one_pass
        else len(each.steps)
        for each in solutions
    ]
    replies: list[dict[int, Reply | None]] = [{} for _ in solutions]  # None while a step is being judged.
    polls = Polls(temperature, votes)

    def ask(index: int, count: int) -> dict[Key, list[int]]:
        steps = range(len(replies[index]), len(prompts[index]))[:count]
        replies[index] |= dict.fromkeys(steps)
        return polls.open({(index, str(solutions[index].id), step): prompts[index][step] for step in steps})

    def then(ballot: Key, vote: Reply) -> dict[Key, list[int]]:
        following: dict[Key, list[int]] = {}
        for (index, _, step), cast in polls.cast(ballot, vote).items():
            given = replies[int(index)]
            given[int(step)] = majority(cast)
            if all(each and each.verdict for each in given.values()):
                following |= ask(int(index), 1)
        return following

    first: dict[Key, list[int]] = {}
    for index in itertools.compress(range(len(solutions)), fits):
        first |= ask(index, at_once[index])
    judge.converse(first, seed, temperature, then)
    return [
        list(filter(None, given.values())) if fit else None for given, fit in zip(replies, fits, strict=True)
    ]


def _prompts(judge: StepJudge, solution: Solution) -> list[list[int]]:
    """One for each step, unless any is too long. The last is tried first, since it is mostly the longest."""
    prompts = (
        judge.prompt(solution.problem, solution.steps[:count]) for count in range(len(solution.steps), 0, -1)
    )
    return list(itertools.takewhile(lambda prompt: len(prompt) <= judge.longest_prompt, prompts))[::-1]


def votes_fault(config: JudgeConfig, temperature: float, votes: int) -> str | None:
    if votes > 1 and (config.one_pass or not temperature):
        return "several votes would all be the same: they need a generative judge, at a temperature above 0"
    return None


def majority(replies: Sequence[Reply]) -> Reply:
    """The first reply on the winning side, with the mean score of all that have a verdict. That breaks a tie."""
    if not (cast := [reply for reply in replies if reply.verdict is not None]):
        return replies[0]
    score, lead = fmean(reply.score or 0 for reply in cast), sum(1 if reply.verdict else -1 for reply in cast)
    verdict = lead > 0 if lead else score >= 0.5
    return replace(next(reply for reply in cast if reply.verdict == verdict), score=score)


def describe_step(reply: Reply | None) -> StepJudgment:
    if reply is None:
        return StepJudgment(verdict=None, score=None, analysis="")
    step = StepJudgment(verdict=reply.rating, score=reply.score, analysis=reply.analysis)
    if reply.neutral is not None:
        step["neutral"] = reply.neutral
    return step


def _judgment(replies: list[Reply]) -> Judgment:
    error, steps = first_error([reply.verdict for reply in replies]), list(map(describe_step, replies))
    return Judgment(status="unparsable" if error is None else "ok", first_error=error, steps=steps)


def _too_long(steps: int) -> Judgment:
    return Judgment(status="too_long", first_error=None, steps=[describe_step(None) for _ in range(steps)])
