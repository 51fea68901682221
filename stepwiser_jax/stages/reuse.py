"""Work that a run takes from elsewhere."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

import pydantic
from etils import epath
from jax.sharding import Mesh

from stepwiser_jax.data.problems import read_problem_ids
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
    """What `train_judge` starts from in place of the chunk model: a run's judge, one of a run's `sft` or
    `train_judge` folders, a model folder or a Hub id."""

    @property
    def lender(self) -> str | None:
        """The run whose chunk model is the policy."""
        return self.annotations or self.policy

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
        if stage not in record["stages"]:
            raise UserError(f"{run} was trained on given labels, so it has no {stage} to reuse")
        home = epath.Path(record.get("borrowed", {}).get(stage, run_dir))
        path = epath.Path(known) if known else home / record["stages"][stage]
        if not (path / "done.json").exists():
            raise UserError(f"{run} hasn't finished {stage}, which this run reuses (looked in {path})")
        return str(path)

    return _open(epath.Path(pinned(f"{stage} of {run}", locate)))


def _open(path: epath.Path) -> Folder:
    return Folder(path.parent.parent, path.parent.name, **read_record(path / "stage.json")["inputs"])


def check_policy(segmented: Folder, tuned: Folder, problems: Any, prompt: str) -> None:
    """Refuses what would make wrong numbers, given this run's `problems` and policy `prompt`."""
    if (taught := tuned.inputs["prompts"][0]) != prompt:
        raise UserError(f"the reused policy was tuned on another prompt; set prompts.policy to {taught!r}")
    if segmented.inputs["problems"] != problems:
        log.warning("the reused run had other problems, so it may have trained on this run's test problems")


def check_annotations(annotated: Folder, rule: Any) -> None:
    if annotated.inputs["settings"].get("adaptive") and annotated.inputs["rule"] != rule:
        raise UserError(
            "the reused annotations have only the rollouts that their own label settings needed: "
            f"{annotated.inputs['rule']}. Use those, or reuse the policy and annotate again."
        )


def stored_model(source: str) -> tuple[Folder, epath.Path] | None:
    """The folder and checkpoint of a run's judge, or of an `sft` or `train_judge` folder; else None."""
    path = epath.Path(source).expanduser()
    if (path / "run.json").exists():
        folder = borrow(source, "train_judge")
    elif (path / "stage.json").exists():
        folder = _open(path if is_remote(path) else path.resolve())
        if folder.stage not in ("sft", "train_judge") or not folder.finished:
            raise UserError(f"{source} is not a finished sft or train_judge folder")
    else:
        return None
    return folder, folder.path / ("latest" if folder.stage == "sft" else "best")


def find_model(source: str, mesh: Mesh) -> tuple[Any, Callable[[], Model]]:
    """What identifies the model, and a function that loads it. A Hub id may end in `@revision`."""
    if stored := stored_model(source):
        return stored[0].identity(), lambda: load_model(stored[1], mesh)
    name, _, revision = (source, "", "") if epath.Path(source).is_dir() else source.partition("@")
    start = StartingModel(ModelConfig(source=name, revision=revision or None), mesh, seed=0)
    return start.identity, lambda: start.load(())


def problems_seen(source: str) -> set[str]:
    """The ids of the problems in a data set, or of those that a run's judge and its policy were trained on."""
    path = epath.Path(source).expanduser()
    if not (path / "run.json").exists():
        return read_problem_ids(source)
    stages = {"segment", "label"} & read_record(path / "run.json")["stages"].keys()
    return {problem_id(row["problem"]) for stage in stages for row in borrow(source, stage).rows("solutions")}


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
