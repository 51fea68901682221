"""Chunk-reset search: the policy writes a chunk, and draws it again if the judge rejects it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stepwiser_jax.judging.interface import Key, Reply, StepJudge
from stepwiser_jax.method.chunks import CLOSE
from stepwiser_jax.method.verdicts import last_box
from stepwiser_jax.sampling.requests import Request, Rollout, Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.tasks.task import Problem


@dataclass
class Attempt:
    rollout: Rollout
    steps: list[str]
    """The solution's chunks, were this attempt kept."""
    judged: list[str]
    """The chunks that it leaves as they are, then the rest as one; empty if it adds no text."""
    reply: Reply | None = None
    """None if there was nothing to judge, or the solution has outgrown the judge's context."""
    accepted: bool = False
    kept: bool = False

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

    def attempt(self, policy: Policy, rollout: Rollout) -> Attempt:
        """Cuts the solution as `annotate` does, so text after a closing tag is judged with that chunk."""
        steps = [chunk.text for chunk in policy.chunks(self.tokens + rollout.tokens)]
        changed = next((at for at, step in enumerate(steps) if [step] != self.steps[at : at + 1]), None)
        return Attempt(
            rollout, steps, [] if changed is None else [*steps[:changed], "\n".join(steps[changed:])]
        )

    def consider(self, attempt: Attempt, attempts: int) -> None:
        tried = self.rounds[-1]
        # Writing nothing is no way out of a rejection while the solution has no answer.
        evades = bool(tried) and not attempt.judged and not last_box("".join(self.steps))
        attempt.accepted = attempt.reply.verdict is True if attempt.reply else not evades
        tried.append(attempt)
        if not attempt.accepted and len(tried) < attempts:
            return
        best = attempt if attempt.accepted else max(tried, key=lambda attempt: attempt.score)
        best.kept = True
        self.tokens += best.rollout.tokens
        self.steps = best.steps
        self.finished = best.rollout.stop != "text" or len(self.tokens) >= self.room
        self.truncated = self.finished and best.rollout.stop != "end"
        self.rounds += [] if self.finished else [[]]


def chunk_reset(
    policy: Policy,
    judge: StepJudge,
    problems: Sequence[Problem],
    sampling: Sampling,
    max_tokens: int,
    attempts: int,
    judge_temperature: float = 0.0,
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
        tries = [search.attempt(policy, rollout) for search, rollout in zip(active, rollouts, strict=True)]
        asked: dict[Key, list[int]] = {}
        for search, attempt in zip(active, tries, strict=True):
            prompt = judge.prompt(search.problem.text, attempt.judged) if attempt.judged else []
            if 0 < len(prompt) <= judge.longest_prompt:
                asked["judge", *attempt.rollout.id] = prompt
        replies = dict(zip(asked, judge.reply(asked, sampling.seed, judge_temperature), strict=True))
        for search, attempt in zip(active, tries, strict=True):
            attempt.reply = replies.get(("judge", *attempt.rollout.id))
            search.consider(attempt, attempts)
    return searches
