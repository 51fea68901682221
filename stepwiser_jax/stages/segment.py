"""Cuts the training problems' worked solutions into chunks, by rule. `self_segment` has a teacher do it."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from stepwiser_jax.method.chunks import segment
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.stages.teacher import TeacherConfig
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Problem, Task

_SHARD = 20_000


class SegmentConfig(Settings):
    problems: PositiveInt | None = None
    """How many training problems to use; null for all."""
    teacher: TeacherConfig | None = None
    """Has a model segment the base model's own responses, in place of a rule. The keys below are for this case."""
    responses: PositiveInt = 16
    """Per problem."""
    keep: PositiveInt = 4
    """The most correct, distinct responses kept per problem."""
    temperature: PositiveFloat = 1.0
    """Of those responses."""
    max_tokens: PositiveInt = 8192
    """Of one of them."""
    compared_problems: PositiveInt = 256
    """Validation problems on which the model is compared before and after `sft`."""


def run(config: SegmentConfig, task: Task, folder: Folder) -> dict[str, Any]:
    solved = [problem for problem in task.splits["train"] if (problem.solution or "").strip()][
        : config.problems
    ]
    if not solved:
        raise UserError(
            "no training problem has a worked `solution` to segment; give some, or a segment.teacher"
        )

    def cut(problems: list[Problem]) -> list[Row]:
        return [
            {"problem": p.text, "answer": p.answer, "chunks": segment(p.solution or "")} for p in problems
        ]

    folder.fill("solutions", solved, _SHARD, cut)
    return hosts.on_first(lambda: summarise(task, folder))


def summarise(task: Task, folder: Folder) -> dict[str, Any]:
    chunks = [len(row["chunks"]) for row in folder.rows("solutions") if row["chunks"]]
    if not chunks:
        raise UserError(f"no response was both correct and well segmented; they are in {folder.path}")
    return {
        "problems": {split: len(problems) for split, problems in task.splits.items()},
        "dropped_problems": task.dropped,
        "solutions": len(chunks),
        "chunks_per_solution": round(sum(chunks) / len(chunks), 2),
    }
