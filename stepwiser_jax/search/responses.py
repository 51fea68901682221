"""A policy's graded responses to problems."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grain

from stepwiser_jax.sampling.requests import Request, Rollout, Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.store.files import Row
from stepwiser_jax.tasks.pool import WORKERS
from stepwiser_jax.tasks.task import Problem, Task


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
