"""Finds the answer checker for a command that has no config."""

from pathlib import Path

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.runs import absolute, is_run, read_run
from stepwiser_jax.tasks.custom import load_class
from stepwiser_jax.tasks.maths import CHECK_SECONDS, Maths
from stepwiser_jax.tasks.task import Task


def find_checker(task: str | None, *sources: str | None) -> Task:
    """The class that `task` names; or else that of the first run that one of the models at `sources` lies in.

    It has no problems. With neither, it is maths.
    """
    paths = [absolute(source) for source in sources if source]
    run_dir = next(
        (home for path in paths for home in (path, path.parent, path.parent.parent) if is_run(home)), None
    )
    config = read_run(run_dir)["config"]["task"] if run_dir else {}
    if not task and run_dir and (task := config.get("custom")):
        task = _located(task, Path(run_dir))
    log.info(f"checker: {task or 'maths'}")
    seconds = config.get("check_seconds", CHECK_SECONDS)
    if not task:
        return Maths({}, {}, seconds)
    return load_class(task, seconds).build({"train": [], "validation": [], "test": []}, {})


def _located(task: str, run_dir: Path) -> str:
    """A relative path starts where the run was started: mostly in a folder above it, or else here."""
    file, _, name = task.rpartition(":")
    if not file.endswith(".py"):
        return task
    for folder in (*run_dir.parents, Path()):
        if (path := folder / Path(file).expanduser()).exists():
            return f"{path}:{name}"
    raise UserError(f"{run_dir} checks answers with {task}, which isn't found; name it with --task")
