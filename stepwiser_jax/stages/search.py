"""Solves test problems by plain sampling and by chunk-reset search, and compares the two."""

from statistics import fmean
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from stepwiser_jax.judging.interface import JudgeConfig
from stepwiser_jax.method.metrics import percent, rate
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.runtime.store import Folder, Row
from stepwiser_jax.sampling.requests import Request, Sampling
from stepwiser_jax.search.chunk_reset import Search, chunk_reset
from stepwiser_jax.stages.context import Context
from stepwiser_jax.tasks.task import Problem

_SHARD = 256


class SearchConfig(Settings):
    problems: PositiveInt | None = None
    """Test problems to solve; null for all."""
    attempts: PositiveInt = 5
    """Per chunk."""
    temperature: NonNegativeFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: float = Field(1.0, gt=0, le=1)
    max_tokens: PositiveInt = 8192
    """Of a solution, not counting rejected chunks."""
    judge_temperature: NonNegativeFloat = 0.0


def run(
    config: SearchConfig,
    asking: JudgeConfig,
    context: Context,
    tuned: Folder,
    trained: Folder,
    folder: Folder,
) -> dict[str, Any]:
    task, policy = context.task, context.policy(context.load(tuned.path / "latest"))
    judge = context.judge(context.load(trained.path / "best"), asking)
    sampling = Sampling(seed_of(context.seed, "search"), config.temperature, config.top_k, config.top_p)

    def solve(problems: list[Problem]) -> list[Row]:
        policy.sampler.forget()
        judge.forget()
        requests = [Request((p.id, "plain"), policy.prompt(p.text), config.max_tokens) for p in problems]
        plain = policy.sampler.sample(requests, sampling)
        searches = chunk_reset(
            policy, judge, problems, sampling, config.max_tokens, config.attempts, config.judge_temperature
        )
        return [
            {
                "id": problem.id,
                "problem": problem.text,
                "plain": outcome(problem, rollout.tokens, rollout.stop == "length"),
                "chunk_reset": outcome(problem, search.tokens, search.truncated),
                "attempts": _attempts(search),
            }
            for problem, rollout, search in zip(problems, plain, searches, strict=True)
        ]

    def outcome(problem: Problem, tokens: list[int], truncated: bool) -> Row:
        text = policy.text(tokens)
        return {
            "text": text,
            "tokens": len(tokens),
            "status": task.grade(problem.answer, text, truncated).status,
        }

    chosen = task.splits["test"][: config.problems]
    if not (problems := [problem for problem in chosen if policy.room(policy.prompt(problem.text), 1) > 0]):
        raise UserError("every test problem fills the model's context")
    samplers = (policy.sampler, judge)
    folder.fill(
        "solutions", problems, _SHARD, solve, lambda: sum(each.tokens_processed() for each in samplers)
    )
    return {"problems": len(problems), "too_long": len(chosen) - len(problems), **_summarise(folder)}


def _attempts(search: Search) -> list[Row]:
    return [
        {
            "chunk": chunk,
            "text": attempt.judged[-1] if attempt.judged else "",
            "tokens": len(attempt.rollout.tokens),
            "accepted": attempt.accepted,
            "kept": attempt.kept,
            "score": attempt.reply and attempt.reply.score,
            "analysis": attempt.reply and attempt.reply.analysis,
            "judge_tokens": len(attempt.reply.example.response) if attempt.reply else 0,
        }
        for chunk, attempts in enumerate(search.rounds)
        for attempt in attempts
    ]


def _summarise(folder: Folder) -> dict[str, Any]:
    rows = list(folder.rows("solutions"))
    attempts = [attempt for row in rows for attempt in row["attempts"]]
    kept = [attempt for attempt in attempts if attempt["kept"] and attempt["text"]]
    plain, searched = ([row[way]["status"] == "correct" for row in rows] for way in ("plain", "chunk_reset"))
    tokens = {
        "plain": fmean(row["plain"]["tokens"] for row in rows),
        "accepted": fmean(row["chunk_reset"]["tokens"] for row in rows),
        "rejected": sum(attempt["tokens"] for attempt in attempts if not attempt["kept"]) / len(rows),
        "judge": sum(attempt["judge_tokens"] for attempt in attempts) / len(rows),
    }
    return {
        **rate("plain_accuracy", plain),
        **rate("chunk_reset_accuracy", searched),
        **rate("gain", [after - before for before, after in zip(plain, searched, strict=True)]),
        "tokens_per_problem": {name: round(count, 1) for name, count in tokens.items()},
        "truncated": {
            way: sum(row[way]["status"] == "truncated" for row in rows) for way in ("plain", "chunk_reset")
        },
        "flagged_chunks": percent(sum(not attempt["accepted"] for attempt in kept), len(kept)),
        "unjudged_chunks": percent(sum(attempt["analysis"] is None for attempt in kept), len(kept)),
    }
