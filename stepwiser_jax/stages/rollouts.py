"""The sampling behind `annotate`: responses to problems, and rollouts from the cuts of a solution."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import grain

from stepwiser_jax.method.sequential import Estimate, estimates
from stepwiser_jax.sampling.requests import Request, Rollout, Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.store.files import Row
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.task import Problem, Status, Task

Plan = Callable[[Sequence[Estimate]], dict[int, int]]
"""From what is known of Q, how many more rollouts to draw at each cut."""

_CHECKS_IN_FLIGHT = 4
"""Rounds of rollouts whose answers may be checked in the background before one is waited for."""


class Outcome(NamedTuple):
    status: Status
    tokens: int


Outcomes = dict[tuple[str, int, int, int], Outcome]
"""By (problem id, solution, cut, index). Cut i is the end of chunk i, counted from 1."""


def respond(
    policy: Policy, task: Task, problems: list[Problem], count: int, max_tokens: int, sampling: Sampling
) -> list[Row]:
    """`count` graded responses to each problem; none to one whose prompt fills the model's context."""
    policy.sampler.forget()
    rows = [
        {"id": p.id, "problem": p.text, "answer": p.answer, "prompt": [], "responses": []} for p in problems
    ]
    by_id: dict[str | int, Row] = {problem.id: row for problem, row in zip(problems, rows, strict=True)}

    def requests() -> Iterator[Request]:
        prompts = grain.MapDataset.source(problems).map(lambda problem: policy.prompt(problem.text))
        for problem, prompt in zip(problems, prompts.to_iter_dataset(grain.ReadOptions(1, 16)), strict=True):
            by_id[problem.id]["prompt"] = prompt
            if policy.room(prompt, max_tokens) > 0:
                yield from (Request((problem.id, index), prompt, max_tokens) for index in range(count))

    def grade(rollout: Rollout) -> Row:
        answer, text = by_id[rollout.id[0]]["answer"], policy.text(rollout.tokens)
        return {"tokens": rollout.tokens, "status": task.grade(answer, text, rollout.stop == "length").status}

    with ThreadPoolExecutor(WORKERS) as checkers:
        graded = {r.id: checkers.submit(grade, r) for r in policy.sampler.stream(requests(), sampling)}
    for key in sorted(graded):
        by_id[key[0]]["responses"].append(graded[key].result())
    return rows


@dataclass
class Annotation:
    """One solution, and the outcomes at its inner cuts so far, in index order."""

    problem: Row
    solution: int
    """Its index among the problem's responses; for one that the user brings, a hash of it."""
    tokens: list[int]
    correct: bool
    ends: list[int]
    """Of each chunk, in tokens."""
    outcomes: list[list[Outcome]] = field(init=False)
    running: int = 0
    finished: list[Rollout] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outcomes = [[] for _ in self.ends[:-1]]

    def prefix(self, cut: int) -> list[int]:
        return self.tokens[: self.ends[cut - 1]]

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

    def run(self, annotations: Sequence[Annotation], sampling: Sampling) -> None:
        self.policy.sampler.forget()
        by_id: dict[tuple[str | int, ...], Annotation] = {
            (annotation.problem["id"], annotation.solution): annotation for annotation in annotations
        }
        fresh = deque(annotations)
        checking: deque[tuple[Annotation, Future[Outcomes]]] = deque()

        def requests() -> Iterator[Request | None]:
            while True:
                # Solutions under way come first, while their prefixes are still cached.
                if checking and (len(checking) > _CHECKS_IN_FLIGHT or not fresh):
                    annotation, checked = checking.popleft()
                    self.known.update(checked.result())
                    yield from self._next_round(annotation)
                else:
                    yield from self._next_round(fresh.popleft()) if fresh else [None]

        with ThreadPoolExecutor(WORKERS) as checkers:
            for rollout in self.policy.sampler.stream(requests(), sampling):
                annotation = by_id[rollout.id[:2]]
                annotation.finished.append(rollout)
                if len(annotation.finished) == annotation.running:
                    checking.append((annotation, checkers.submit(self._check, annotation)))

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
                    Request(key, prompts[key[2]], self.max_tokens - annotation.ends[key[2] - 1])
                    for key in missing
                ]
            for key in keys:
                annotation.outcomes[key[2] - 1].append(self.known[key])
        return []

    def _check(self, annotation: Annotation) -> Outcomes:
        outcomes: Outcomes = {}
        for rollout in annotation.finished:
            cut, index = map(int, rollout.id[2:])
            text = self.policy.text(annotation.prefix(cut) + rollout.tokens)
            grade = self.task.grade(annotation.problem["answer"], text, rollout.stop == "length")
            outcomes[annotation.problem["id"], annotation.solution, cut, index] = Outcome(
                grade.status, len(rollout.tokens)
            )
        return outcomes
