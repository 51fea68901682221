"""Work that a run takes from elsewhere."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import pydantic
from etils import epath
from jax.sharding import Mesh

from stepwiser_jax.data.problems import read_problem_ids
from stepwiser_jax.data.solutions import read_solutions
from stepwiser_jax.model import handles
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.store.files import read_record
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.runs import borrow, is_run
from stepwiser_jax.tasks.task import Task, problem_id

Given = dict[str, list[list[str]]]
"""By problem id, the steps of each solution that the user brings."""


class ReuseConfig(Settings):
    policy: str | None = None
    """A run whose chunk model takes the place of `segment` and `sft`."""
    annotations: str | None = None
    """A run whose chunk model and annotations take the place of `segment`, `sft` and `annotate`."""
    solutions: str | None = None
    """A file of solutions to the task's problems, which `annotate` labels in place of the policy's own."""
    judge: str | None = None
    """What `train_judge` starts from in place of the chunk model: a run's judge, one of a run's `sft` or
    `train_judge` folders, a model folder or a Hub id."""
    trained_judge: str | None = None
    """A finished judge that `search`, `select` and `train_policy` use in place of this run's own."""

    @property
    def lender(self) -> str | None:
        """The run whose chunk model is the policy."""
        return self.annotations or self.policy

    @pydantic.model_validator(mode="after")
    def _annotations_come_alone(self) -> Self:
        if self.annotations and (self.policy or self.solutions):
            raise ValueError("annotations come with their policy and solutions; set those two to null")
        return self


def check_policy(segmented: Folder, tuned: Folder, problems: Any, prompt: str) -> None:
    """Refuses what would make wrong numbers, given this run's `problems` and policy `prompt`."""
    if (taught := tuned.inputs["prompts"][0]) != prompt:
        raise UserError(f"the reused policy was tuned on another prompt; set prompts.policy to {taught!r}")
    if segmented.inputs["problems"] != problems:
        log.warning("the reused run had other problems, so it may have trained on this run's test problems")


def check_annotations(annotated: Folder, tuned: Folder, rule: Any) -> None:
    if annotated.inputs["tuned"] != tuned.identity():
        raise UserError(
            f"the reused annotations are from {annotated.inputs['tuned']}, but this run had already borrowed the "
            f"policy {tuned.identity()}; use a new run_dir"
        )
    if annotated.inputs["settings"].get("adaptive") and annotated.inputs["rule"] != rule:
        raise UserError(
            "the reused annotations have only the rollouts that their own label settings needed: "
            f"{annotated.inputs['rule']}. Use those, or reuse the policy and annotate again."
        )


def find_model(source: str, mesh: Mesh) -> tuple[Any, Callable[[], Model]]:
    """What identifies the model, and a function that loads it."""
    handle = handles.find_model(source, "judge")
    return handle.identity(), lambda: handle.load(mesh)


def problems_seen(source: str) -> set[str]:
    """The ids of the problems in a data set, or of those that a run's judge and its policy were trained on."""
    if not is_run(source):
        return read_problem_ids(source)
    stages = {"segment", "label"} & read_record(epath.Path(source).expanduser() / "run.json")["stages"].keys()
    return {problem_id(row["problem"]) for stage in stages for row in borrow(source, stage).rows("solutions")}


def given_solutions(source: str, task: Task) -> Given:
    usable = {problem.id for split in ("train", "validation") for problem in task.splits[split]}
    solutions, given = list(read_solutions(source)), defaultdict(list)
    for solution in solutions:
        if (key := problem_id(solution.problem)) in usable and not solution.fault:
            given[key].append(solution.steps)
    if not given:
        raise UserError(f"no row of {source} poses one of the task's training or validation problems")
    if others := len(solutions) - sum(map(len, given.values())):
        log.warning(
            f"{others} rows of {source} are skipped: unusable, or of a test problem or one that the task lacks"
        )
    return dict(given)
