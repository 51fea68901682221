"""Finds a finished stage in a run directory."""

from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store.files import is_remote, read_record
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.pins import pinned

JUDGE_CARD = "judge.json"

_CHECKPOINTS = {"sft": "latest", "train_judge": "best", "select": "latest", "train_policy": "latest"}


def is_run(source: str | epath.Path) -> bool:
    return (epath.Path(source).expanduser() / "run.json").exists()


def borrow(run: str, stage: str) -> Folder:
    """The finished `stage` of another run's latest settings, as they were when this run first asked."""

    def locate(known: str | None) -> str:
        if not is_run(run_dir := _absolute(run)):
            raise UserError(f"{run} is not a run directory, so it has no {stage}")
        record = read_record(run_dir / "run.json")
        if stage not in record["stages"]:
            raise UserError(f"{run} has no {stage} stage, only {', '.join(record['stages'])}")
        home = epath.Path(record.get("borrowed", {}).get(stage, run_dir))
        path = epath.Path(known) if known else home / record["stages"][stage]
        if not (path / "done.json").exists():
            others = ", ".join(str(done.parent) for done in home.glob(f"{stage}/*/done.json"))
            hint = f" Finished with other settings: {others}" if others else ""
            raise UserError(
                f"{run} hasn't finished {stage} with its latest settings (looked in {path}).{hint}"
            )
        return str(path)

    return open_folder(epath.Path(pinned(f"{stage} of {run}", locate)))


def open_folder(path: epath.Path) -> Folder:
    return Folder(path.parent.parent, path.parent.name, **read_record(path / "stage.json")["inputs"])


def find_trained(source: str, usual: str) -> Folder | None:
    """The stage with a model that `RUN/STAGE/FINGERPRINT` or `RUN/STAGE` names; for `RUN`, its `usual` one."""
    if is_run(path := _absolute(source)):
        return borrow(source, usual)
    if path.name in _CHECKPOINTS and is_run(path.parent):
        return borrow(str(path.parent), path.name)
    if not (path / "stage.json").exists():
        return None
    if (path / JUDGE_CARD).exists():  # It may have been copied out of its run.
        folder = Folder(path.parent.parent, "train_judge", **read_record(path / "stage.json")["inputs"])
        folder.path = path
        return folder
    if (folder := open_folder(path)).stage not in _CHECKPOINTS or not folder.finished:
        raise UserError(f"{source} is not a finished folder of {', '.join(_CHECKPOINTS)}")
    return folder


def checkpoint_of(folder: Folder) -> epath.Path:
    return folder.path / _CHECKPOINTS[folder.stage]


def _absolute(source: str) -> epath.Path:
    path = epath.Path(source).expanduser()
    return path if is_remote(path) else path.resolve()
