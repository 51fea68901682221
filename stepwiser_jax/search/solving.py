"""Solves a user's problems outside a run, for the `solve` command and `Solver`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypedDict

from pydantic import NonNegativeFloat, PositiveInt

from stepwiser_jax.judging.interface import StepJudge
from stepwiser_jax.judging.judge import SHARD, StepJudgment, describe_steps
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.sampling.requests import Sampling
from stepwiser_jax.search.chunk_reset import Search, chunk_reset
from stepwiser_jax.search.drafts import Draft, Result, Searcher
from stepwiser_jax.search.methods import BRANCHES, UNGUIDED, Method, Strategy, search
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.tasks.task import Problem, Task


class SolveConfig(Settings):
    method: Method = "chunk_reset"
    size: PositiveInt = 5
    path_score: PathScore = "min"
    temperature: NonNegativeFloat = 1.0
    seed: int = 0
    max_tokens: PositiveInt = 2048


class Solved(TypedDict):
    status: Literal["ok", "truncated", "too_long"]
    answer: str | None
    solution: str
    chunks: list[str]
    steps: list[StepJudgment]
    tokens: dict[str, int]


def solve(
    config: SolveConfig,
    policy: Policy,
    judge: StepJudge | None,
    task: Task,
    problems: Sequence[str],
    watch: Callable[[list[Search]], None] | None = None,
) -> Iterator[Solved]:
    """With `watch`, chunk-reset shows each batch of problems to it after every round."""
    if judge is None and config.method not in UNGUIDED:
        raise UserError(f"{config.method} needs a judge")
    strategy = Strategy.of(config.method, config.size, config.path_score)
    searcher = Searcher(policy, judge, task, Sampling(config.seed, config.temperature), config.max_tokens)
    for start in range(0, len(problems), SHARD):
        searcher.forget()
        shard = [Problem(text, "") for text in problems[start : start + SHARD]]
        starts = {problem.id: searcher.start(problem) for problem in shard if policy.fits(problem.text)}
        if watch and strategy.method == "chunk_reset":
            results = chunk_reset(searcher, list(starts.values()), strategy.size, watch)
        else:
            results = search(searcher, list(starts.values()), [strategy], BRANCHES)[strategy]
        by_id = dict(zip(starts, results, strict=True))
        yield from (_describe(policy, by_id.get(each.id) or Result(Draft(each, []))) for each in shard)


def _describe(policy: Policy, result: Result) -> Solved:
    draft = result.draft
    return Solved(
        status="too_long" if not draft.prompt else "truncated" if draft.stop == "length" else "ok",
        answer=draft.answer,
        solution=policy.text(draft.tokens),
        chunks=draft.steps,
        steps=describe_steps(draft.steps, draft.replies),
        tokens=result.tokens,
    )
