"""Cuts the training problems' worked solutions into chunks, by rule; or has a teacher cut the model's own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stepwiser_jax.method.chunks import segment
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.stages import Hashed
from stepwiser_jax.stages.segment import teacher
from stepwiser_jax.stages.segment.teacher import SegmentConfig
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Problem

if TYPE_CHECKING:
    from stepwiser_jax.workflow import Workflow

_SHARD = 20_000


def inputs(flow: "Workflow") -> "Inputs | teacher.Inputs":
    config = flow.config.segment
    return teacher.inputs(flow) if config.teacher else Inputs(config, flow.problems("train"))


@dataclass(frozen=True)
class Inputs:
    segment: SegmentConfig
    train: Hashed[Problem]
    code: int = 2

    unused = frozenset(
        f"segment.{key}" for key in SegmentConfig.model_fields.keys() - {"problems", "teacher"}
    )

    def run(self, folder: Folder) -> dict[str, Any]:
        solved = [problem for problem in self.train if (problem.solution or "").strip()][
            : self.segment.problems
        ]
        if not solved:
            raise UserError(
                "no training problem has a worked `solution` to segment; give some, a segment.teacher or a policy"
            )

        def cut(problems: list[Problem]) -> list[Row]:
            return [
                {"problem": p.text, "answer": p.answer, "chunks": segment(p.solution or "")} for p in problems
            ]

        folder.fill("solutions", solved, _SHARD, cut)
        return hosts.on_first(lambda: teacher.summarise(folder))
