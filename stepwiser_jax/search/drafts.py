"""What every search method is made of: solutions that the policy extends and the judge reads."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.interface import Decoding, Key, Query, Reply, StepJudge
from stepwiser_jax.judging.judge import describe_steps, judge_steps
from stepwiser_jax.method.answers import final_answer
from stepwiser_jax.method.paths import PathScore, path_score, rank
from stepwiser_jax.runtime.progress import warn_once
from stepwiser_jax.sampling.requests import Request, Rollout, Sampling, Stop
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.task import Problem, Status, Task


@dataclass(frozen=True)
class Draft:
    """A solution, or the start of one."""

    problem: Problem
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    replies: list[Reply | None] = field(default_factory=list)
    """The judge's, to each step; None where it has not read it."""
    stop: Stop = "text"

    @property
    def finished(self) -> bool:
        return self.stop != "text"

    @property
    def answer(self) -> str | None:
        return None if self.stop == "length" else final_answer("\n".join(self.steps))

    @property
    def judge_tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies if reply)

    def score(self, by: PathScore) -> float | None:
        return path_score(describe_steps(self.steps, self.replies), by)

    def rank(self, by: PathScore) -> tuple[bool, bool, float]:
        return rank(not self.finished or self.answer is not None, self.score(by))


@dataclass
class Attempt:
    """One more chunk for a draft."""

    rollout: Rollout
    draft: Draft
    """The solution, were this attempt kept."""
    judged: list[str]
    """The chunks that it leaves as they are, then the rest as one; empty if it adds no text."""
    reply: Reply | None = None
    """None if there was nothing to judge, or the solution has outgrown the judge's context."""
    accepted: bool = False
    kept: bool = False

    @property
    def judge_tokens(self) -> int:
        return self.reply.tokens if self.reply else 0


class Result(NamedTuple):
    """A method's solution, and the tokens that it took to find."""

    draft: Draft
    rejected: int = 0
    judge: int = 0
    rounds: Sequence[Sequence[Attempt]] = ()
    """Of chunk-reset: the attempts at each chunk."""

    @property
    def tokens(self) -> dict[str, int]:
        parts = {"accepted": len(self.draft.tokens), "rejected": self.rejected, "judge": self.judge}
        return parts | {"total": sum(parts.values())}


@dataclass(frozen=True)
class Searcher:
    """A key names a draw: with the seed, it decides the random stream. The judge gets text, never the policy's ids."""

    policy: Policy
    judge: StepJudge | None
    task: Task
    sampling: Sampling
    max_tokens: int
    judge_temperature: float = 0.0

    def start(self, problem: Problem) -> Draft:
        return Draft(problem, self.policy.prompt(problem.text))

    def forget(self) -> None:
        self.policy.sampler.forget()
        if self.judge:
            self.judge.forget()

    def complete(self, drafts: Mapping[Key, Draft]) -> list[Draft]:
        """Writes each to its end, with no judge."""
        return [attempt.draft for attempt in self._draw(drafts, self.sampling)]

    def extend(self, drafts: Mapping[Key, Draft]) -> list[Attempt]:
        """Writes a chunk for each."""
        return self._draw(drafts, replace(self.sampling, stop_text=self.policy.stop_text))

    def judge_attempts(self, attempts: Sequence[Attempt]) -> None:
        assert self.judge
        attempts = [attempt for attempt in attempts if attempt.judged]
        queries = [
            Query(("judge", *each.rollout.id), each.draft.problem.text, each.judged, last_only=True)
            for each in attempts
        ]
        for index, replies in self.judge.judge(queries, self._decoding):
            attempt = attempts[index]
            attempt.reply, draft, same = next(iter(replies), None), attempt.draft, len(attempt.judged) - 1
            attempt.draft = replace(
                draft, replies=draft.replies[:same] + [attempt.reply] * len(draft.steps[same:])
            )

    def judge_whole(self, drafts: Sequence[Draft]) -> list[Draft]:
        assert self.judge
        solutions = [Solution(draft.problem.id, draft.problem.text, draft.steps) for draft in drafts]
        return [
            replace(draft, replies=[*replies, *[None] * (len(draft.steps) - len(replies))])
            for draft, replies in zip(drafts, judge_steps(self.judge, solutions, self._decoding), strict=True)
        ]

    def grade(self, drafts: Sequence[Draft]) -> list[Status]:
        def status(draft: Draft) -> Status:
            return self.task.grade(
                draft.problem.answer, self.policy.text(draft.tokens), draft.stop == "length"
            ).status

        with ThreadPoolExecutor(WORKERS) as checkers:
            statuses = list(checkers.map(status, drafts))
        if any(
            status == "correct" and draft.answer is None
            for draft, status in zip(drafts, statuses, strict=True)
        ):
            warn_once(
                "some correct solutions state no final answer, so search and step rewards rank them last"
            )
        return statuses

    @property
    def _decoding(self) -> Decoding:
        return Decoding(self.sampling.seed, self.judge_temperature)

    def _draw(self, drafts: Mapping[Key, Draft], sampling: Sampling) -> list[Attempt]:
        requests = [Request(key, d.prompt + d.tokens, self._room(d)) for key, d in drafts.items()]
        rollouts = {rollout.id: rollout for rollout in self.policy.sampler.sample(requests, sampling)}
        while more := [
            Request((*key, len(each.tokens)), drafts[key].prompt + tokens, room)
            for key, each in rollouts.items()
            if each.stop == "text"
            and (room := self._room(drafts[key]) - len(each.tokens))
            and not self.policy.ends_step(tokens := drafts[key].tokens + each.tokens)
        ]:
            for rest in self.policy.sampler.sample(more, sampling):
                start = rollouts[key := rest.id[:-1]]
                rollouts[key] = Rollout(
                    key, start.tokens + rest.tokens, start.logprobs + rest.logprobs, rest.stop
                )
        return list(map(self._attempt, drafts.values(), rollouts.values()))

    def _attempt(self, draft: Draft, rollout: Rollout) -> Attempt:
        """Cuts the solution as `annotate` does, so text after a closing tag is judged with that chunk."""
        tokens = draft.tokens + rollout.tokens
        steps = [chunk.text for chunk in self.policy.chunks(tokens)]
        same = next((at for at, step in enumerate(steps) if [step] != draft.steps[at : at + 1]), len(steps))
        replies = draft.replies[:same] + [None] * len(steps[same:])
        full = rollout.stop == "text" and len(rollout.tokens) >= self._room(draft)
        longer = Draft(
            draft.problem,
            draft.prompt,
            tokens,
            draft.logprobs + rollout.logprobs,
            steps,
            replies,
            "length" if full else rollout.stop,
        )
        return Attempt(rollout, longer, [*steps[:same], "\n".join(steps[same:])] if steps[same:] else [])

    def _room(self, draft: Draft) -> int:
        return self.policy.room(draft.prompt, self.max_tokens) - len(draft.tokens)
