"""Rollouts from the cuts of a solution."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepwiser_jax.method.chunks import Chunk
from stepwiser_jax.method.sequential import Estimate, estimates
from stepwiser_jax.runtime.hashing import fingerprint, seed_of
from stepwiser_jax.sampling.requests import Request, Rollout, Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.store.files import Row
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.task import Status, Task

Plan = Callable[[Sequence[Estimate]], dict[int, int]]
"""From what is known of Q, how many more rollouts to draw at each cut."""

_CHECKS_IN_FLIGHT = 4
"""Rounds of rollouts whose answers may be checked in the background before one is waited for."""


class Outcome(NamedTuple):
    status: Status
    tokens: int
    checked: bool = True
    """False for one that format 1 stored, whose status is that of the checker of its day."""


Outcomes = dict[tuple[str, int, int, int], Outcome]
"""By (problem id, solution, cut, index). Cut i is the end of chunk i, counted from 1."""


@dataclass
class Annotation:
    """One solution, and the outcomes at its inner cuts so far, in index order."""

    problem: Row
    solution: int
    """Its index among the problem's responses; for one that the user brings, a hash of it."""
    tokens: list[int]
    correct: bool
    chunks: list[Chunk]
    outcomes: list[list[Outcome]] = field(init=False)
    running: int = 0
    finished: list[Rollout] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outcomes = [[] for _ in self.chunks[:-1]]

    def prefix(self, cut: int) -> list[int]:
        return self.tokens[: self.chunks[cut - 1].end]

    def prefix_hash(self, cut: int) -> str:
        return fingerprint(self.problem["prompt"], self.prefix(cut))

    def grade(self, policy: Policy, task: Task, cut: int, rollout: list[int], truncated: bool) -> Status:
        return task.grade(self.problem["answer"], policy.text(self.prefix(cut) + rollout), truncated).status

    @classmethod
    def given(
        cls, policy: Policy, task: Task, row: Row, steps: Sequence[str], room: int
    ) -> tuple["Annotation", Status]:
        """Of a solution that the user brings, with its grade. One of over `room` tokens is truncated."""
        tokens, chunks = policy.lay_out(steps, (response["tokens"] for response in row["responses"]))
        status = task.grade(row["answer"], policy.text(tokens), len(tokens) > room).status
        cuts = [] if policy.tags else [chunk.end for chunk in chunks]  # Tags show them in the text.
        index = seed_of(policy.sampler.tokenizer.decode(tokens), *cuts) >> 2
        return cls(row, index, tokens, status == "correct", chunks), status

    def estimates(self, m: int) -> list[Estimate]:
        responses = [response["status"] == "correct" for response in self.problem["responses"]]
        inner = [[outcome.status == "correct" for outcome in drawn] for drawn in self.outcomes]
        return estimates(responses, inner, self.correct, m)


@dataclass
class RolloutRounds:
    """Draws rounds of rollouts for each solution until `plan` wants no more.

    A round counts only once all of it is in, so nothing depends on which rollouts finish first, or on
    how long the checker takes. Outcomes in `known` are used and not drawn again; new ones are added to it.
    """

    policy: Policy
    task: Task
    plan: Plan
    m: int
    max_tokens: int
    known: Outcomes

    def run(self, annotations: Sequence[Annotation], sampling: Sampling) -> list[Row]:
        """Returns a row for each rollout that was drawn."""
        self.policy.sampler.forget()
        by_id: dict[tuple[str | int, ...], Annotation] = {
            (annotation.problem["id"], annotation.solution): annotation for annotation in annotations
        }
        fresh = deque(annotations)
        checking: deque[tuple[Annotation, Future[list[Row]]]] = deque()
        drawn: dict[tuple[str, int, int, int], Row] = {}

        def requests() -> Iterator[Request | None]:
            while True:
                # Solutions under way come first, while their prefixes are still cached.
                if checking and (len(checking) > _CHECKS_IN_FLIGHT or not fresh):
                    annotation, checked = checking.popleft()
                    for row in checked.result():
                        drawn[key := (row["id"], row["solution"], row["cut"], row["index"])] = row
                        self.known[key] = Outcome(row["status"], row["tokens"])
                    yield from self._next_round(annotation)
                else:
                    yield from self._next_round(fresh.popleft()) if fresh else [None]

        with ThreadPoolExecutor(WORKERS) as checkers:
            for rollout in self.policy.sampler.stream(requests(), sampling):
                annotation = by_id[rollout.id[:2]]
                annotation.finished.append(rollout)
                if len(annotation.finished) == annotation.running:
                    checking.append((annotation, checkers.submit(self._check, annotation)))
        return [drawn[key] for key in sorted(drawn)]

    def _next_round(self, annotation: Annotation) -> list[Request]:
        """Takes up the rounds that are known, and returns what the first unknown one lacks."""
        problem = annotation.problem
        while wanted := self.plan(annotation.estimates(self.m)):
            keys = [
                (problem["id"], annotation.solution, cut, len(annotation.outcomes[cut - 1]) + index)
                for cut in sorted(wanted, reverse=True)  # The longest prefix holds the others.
                for index in range(wanted[cut])
            ]
            if missing := [key for key in keys if key not in self.known]:
                annotation.running, annotation.finished = len(missing), []
                prompts = {cut: problem["prompt"] + annotation.prefix(cut) for cut in wanted}
                return [
                    Request(key, prompts[key[2]], self.max_tokens - annotation.chunks[key[2] - 1].end)
                    for key in missing
                ]
            for key in keys:
                annotation.outcomes[key[2] - 1].append(self.known[key])
        return []

    def _check(self, annotation: Annotation) -> list[Row]:
        rows = []
        for rollout in annotation.finished:
            cut, index = map(int, rollout.id[2:])
            status = annotation.grade(self.policy, self.task, cut, rollout.tokens, rollout.stop == "length")
            rows.append(
                {
                    "id": rollout.id[0],
                    "solution": annotation.solution,
                    "cut": cut,
                    "index": index,
                    "status": status,
                }
                | {"tokens": len(rollout.tokens), "ids": np.array(rollout.tokens, np.int32)}
                | {"prefix": annotation.prefix_hash(cut)}
            )
        return rows
