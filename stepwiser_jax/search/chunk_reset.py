"""Chunk-reset search: the policy writes a chunk, and draws it again if the judge rejects it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stepwiser_jax.judging.generative import GenerativeJudge, Key, Reply
from stepwiser_jax.method.chunks import CLOSE
from stepwiser_jax.sampling.requests import Request, Rollout, Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.tasks.task import Problem


@dataclass
class Attempt:
    rollout: Rollout
    text: str
    reply: Reply | None
    """None if there was nothing to judge, or the solution has outgrown the judge's context."""
    kept: bool = False

    @property
    def accepted(self) -> bool:
        return self.reply is None or self.reply.verdict is True

    @property
    def score(self) -> float:
        return -1 if self.reply is None or self.reply.score is None else self.reply.score


@dataclass
class Search:
    """The state of one problem."""

    problem: Problem
    prompt: list[int]
    room: int
    rounds: list[list[Attempt]] = field(default_factory=lambda: [[]])
    """The attempts at each chunk."""
    tokens: list[int] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    finished: bool = False
    truncated: bool = False

    def consider(self, attempt: Attempt, attempts: int) -> None:
        tried = self.rounds[-1]
        tried.append(attempt)
        if not attempt.accepted and len(tried) < attempts:
            return
        best = attempt if attempt.accepted else max(tried, key=lambda attempt: attempt.score)
        best.kept = True
        self.tokens += best.rollout.tokens
        self.steps += [best.text] if best.text else []
        self.finished = best.rollout.stop != "text" or len(self.tokens) >= self.room
        self.truncated = self.finished and best.rollout.stop != "end"
        self.rounds += [] if self.finished else [[]]


def chunk_reset(
    policy: Policy,
    judge: GenerativeJudge,
    problems: Sequence[Problem],
    sampling: Sampling,
    max_tokens: int,
    attempts: int,
) -> list[Search]:
    """Searches all problems in step. When every attempt at a chunk is rejected, the best-scored one stays."""
    prompts = [policy.prompt(problem.text) for problem in problems]
    searches = [
        Search(p, prompt, policy.room(prompt, max_tokens))
        for p, prompt in zip(problems, prompts, strict=True)
    ]
    while active := [search for search in searches if not search.finished]:
        requests = [
            Request(
                (s.problem.id, len(s.rounds), len(s.rounds[-1])), s.prompt + s.tokens, s.room - len(s.tokens)
            )
            for s in active
        ]
        rollouts = policy.sampler.sample(requests, replace(sampling, stop_text=CLOSE))
        texts = [policy.text(rollout.tokens).strip() for rollout in rollouts]
        asked: dict[Key, list[int]] = {}
        for search, rollout, text in zip(active, rollouts, texts, strict=True):
            if (
                text
                and len(prompt := judge.prompt(search.problem.text, [*search.steps, text]))
                <= judge.longest_prompt
            ):
                asked["judge", *rollout.id] = prompt
        replies = dict(zip(asked, judge.reply(asked, sampling.seed, judge.config.temperature), strict=True))
        for search, rollout, text in zip(active, rollouts, texts, strict=True):
            search.consider(Attempt(rollout, text, replies.get(("judge", *rollout.id))), attempts)
    return searches
