"""Cuts the training problems' solutions into chunks, by rule."""

from typing import Any

from pydantic import PositiveInt

from stepwiser_jax.method.chunks import segment
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.runtime.store import Folder, Row
from stepwiser_jax.tasks.task import Problem, Task

_SHARD = 20_000


class SegmentConfig(Settings):
    problems: PositiveInt | None = None
    """How many solved training problems to use; null for all."""


def run(config: SegmentConfig, task: Task, folder: Folder) -> dict[str, Any]:
    solved = [problem for problem in task.splits["train"] if (problem.solution or "").strip()][
        : config.problems
    ]
    if not solved:
        raise UserError("segment needs worked solutions, and no training problem has a `solution`")

    def cut(problems: list[Problem]) -> list[Row]:
        return [
            {"problem": p.text, "answer": p.answer, "chunks": segment(p.solution or "")} for p in problems
        ]

    folder.fill("solutions", solved, _SHARD, cut)
    chunks = hosts.on_first(lambda: sum(len(row["chunks"]) for row in folder.rows("solutions")))
    return {
        "problems": {split: len(problems) for split, problems in task.splits.items()},
        "dropped_problems": task.dropped,
        "solutions": len(solved),
        "chunks_per_solution": round(chunks / len(solved), 2),
    }
