"""Finds the answer checker for a command that has no config."""

from pathlib import Path

from stepwiser_jax.data.loading import TaskConfig, load_task
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import validate
from stepwiser_jax.store.runs import absolute, is_run, read_run
from stepwiser_jax.tasks.custom import load_class
from stepwiser_jax.tasks.maths import CHECK_SECONDS, Maths
from stepwiser_jax.tasks.task import Task


def find_checker(task: str | None, *sources: str | None) -> Task:
    """The class that `task` names; or else that of the first run that one of the models at `sources` lies in.

    With neither, it is maths. No data set is read.
    """
    paths = [absolute(source) for source in sources if source]
    run_dir = next(
        (home for path in paths for home in (path, path.parent, path.parent.parent) if is_run(home)), None
    )
    config = read_run(run_dir)["config"] if run_dir else {"task": {}}
    settings = config["task"]
    own = (
        _located(settings["custom"], Path(run_dir))
        if run_dir and settings.get("custom") and not task
        else None
    )
    log.info(f"checker: {task or own or 'maths'}")
    if own and not settings["data"]:  # Its checker may rely on what it generates.
        return load_task(validate(TaskConfig, settings | {"custom": own}), config["seed"])
    seconds = settings.get("check_seconds", CHECK_SECONDS)
    if name := task or own:
        return load_class(name, seconds).build({"train": [], "validation": [], "test": []}, {})
    return Maths({}, {}, seconds)


def _located(task: str, run_dir: Path) -> str:
    """A relative path starts where the run was started: mostly in a folder above it, or else here."""
    file, _, name = task.rpartition(":")
    if not file.endswith(".py"):
        return task
    for folder in (*run_dir.parents, Path()):
        if (path := folder / Path(file).expanduser()).exists():
            return f"{path}:{name}"
    raise UserError(f"{run_dir} checks answers with {task}, which isn't found; name it with --task")
