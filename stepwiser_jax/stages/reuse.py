"""Work that a run takes from elsewhere."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import pydantic
from etils import epath
from jax.sharding import Mesh

from stepwiser_jax.data.solutions import read_solutions
from stepwiser_jax.model.model import Model
from stepwiser_jax.model.start import ModelConfig, StartingModel
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.pins import pinned
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.runtime.store import Folder, is_remote, read_record
from stepwiser_jax.tasks.task import Task, problem_id
from stepwiser_jax.training.checkpoints import load_model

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
    """What `train_judge` starts from in place of the chunk model: a run's judge, a model folder or a Hub id."""

    @pydantic.model_validator(mode="after")
    def _annotations_come_alone(self) -> Self:
        if self.annotations and (self.policy or self.solutions):
            raise ValueError("annotations come with their policy and solutions; set those two to null")
        return self


def borrow(run: str, stage: str) -> Folder:
    """The finished `stage` of another run's latest settings, as they were when this run first asked."""

    def locate(known: str | None) -> str:
        run_dir = epath.Path(run).expanduser()
        run_dir = run_dir if is_remote(run_dir) else run_dir.resolve()
        if not (run_dir / "run.json").exists():
            raise UserError(f"{run} is not a run directory, so its {stage} can't be reused")
        record = read_record(run_dir / "run.json")
        home = epath.Path(record.get("borrowed", {}).get(stage, run_dir))
        path = epath.Path(known) if known else home / record["stages"][stage]
        if not (path / "done.json").exists():
            raise UserError(f"{run} hasn't finished {stage}, which this run reuses (looked in {path})")
        return str(path)

    path = epath.Path(pinned(f"{stage} of {run}", locate))
    return Folder(path.parent.parent, stage, **read_record(path / "stage.json")["inputs"])


def check_borrowed(
    segmented: Folder, tuned: Folder, annotated: Folder | None, problems: Any, prompt: str, rule: Any
) -> None:
    """Refuses what would make wrong numbers, given this run's `problems`, policy `prompt` and label `rule`."""
    if (taught := tuned.inputs["prompts"][0]) != prompt:
        raise UserError(f"the reused policy was tuned on another prompt; set prompts.policy to {taught!r}")
    drawn: dict[str, Any] = annotated.inputs if annotated else {"settings": {}}
    if drawn["settings"].get("adaptive") and drawn["rule"] != rule:
        raise UserError(
            f"the reused annotations have only the rollouts that their own label settings needed: {drawn['rule']}. "
            "Use those, or reuse the policy and annotate again."
        )
    if segmented.inputs["problems"] != problems:
        log.warning("the reused run had other problems, so it may have trained on this run's test problems")


def judge_start(source: str, mesh: Mesh) -> tuple[Any, Callable[[], Model]]:
    """What identifies the model, and a function that loads it. A Hub id may end in `@revision`."""
    if (epath.Path(source).expanduser() / "run.json").exists():
        folder = borrow(source, "train_judge")
        return folder.identity(), lambda: load_model(folder.path / "best", mesh)
    name, _, revision = (source, "", "") if epath.Path(source).is_dir() else source.partition("@")
    start = StartingModel(ModelConfig(source=name, revision=revision or None), mesh, seed=0)
    return start.identity, lambda: start.load(())


def given_solutions(source: str, task: Task) -> Given:
    usable = {problem.id for split in ("train", "validation") for problem in task.splits[split]}
    solutions, given = read_solutions(source), defaultdict(list)
    for solution in solutions:
        if (key := problem_id(solution.problem)) in usable:
            given[key].append(solution.steps)
    if not given:
        raise UserError(f"no row of {source} poses one of the task's training or validation problems")
    if others := len(solutions) - sum(map(len, given.values())):
        log.warning(
            f"{others} rows of {source} pose a test problem or one that the task lacks, and are skipped"
        )
    return dict(given)
