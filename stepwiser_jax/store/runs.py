"""Finds a stage's folder in a run directory, or in the runs that it borrows from."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store.files import is_remote, read_record
from stepwiser_jax.store.folders import CHECKPOINTS, Folder
from stepwiser_jax.store.pins import pinned, pinned_under
from stepwiser_jax.store.upgrade import upgrade_run


def is_run(source: str | epath.Path) -> bool:
    return (epath.Path(source).expanduser() / "run.json").exists()


def read_run(source: str | epath.Path) -> dict[str, Any]:
    """Its `stages` are the folders of its latest config. Those that it has `offered` to other runs and commands are
    the same, except that a control's never are."""
    if not is_run(run_dir := absolute(source)):
        raise UserError(f"{source} is not a run directory: it has no run.json")
    return upgrade_run(run_dir, read_record(run_dir / "run.json"))


def locate(run_dir: epath.Path, record: dict[str, Any], name: str) -> epath.Path:
    """The path of the folder `STAGE/FINGERPRINT` that the run has, or borrows."""
    home = record["borrowed"].get(name.partition("/")[0])
    return follow_move(run_dir, epath.Path(home) / name, 3) if home else run_dir / name


def follow_move(run_dir: epath.Path, path: epath.Path, least: int) -> epath.Path:
    """Where a `path` that the run stored is now, if the two were moved together. Its `least` last parts stayed."""
    ends = ("/".join(path.parts[-count:]) for count in range(len(path.parts) - 1, least - 1, -1))
    moved = (parent / end for end in ends for parent in absolute(run_dir).parents[:-1])
    return path if path.exists() else next((each for each in moved if each.exists()), path)


def borrow(run: str, stage: str) -> Folder:
    """The finished `stage` that another run offers, as it was when this run first asked."""
    run_dir, record = absolute(run), read_run(run)

    def choose(known: str | None) -> str:
        # A run that has moved may be named in a new way.
        lost = [path for path in pinned_under(f"{stage} of ") if not epath.Path(path).exists()]
        earlier = [f"{stage}/{epath.Path(path).name}" for path in ([known] if known else lost)]
        for name in earlier if known else [*earlier, record["offered"].get(stage)]:
            for path in (run_dir / name, locate(run_dir, record, name)) if name else ():
                if (path / "done.json").exists():
                    return str(path)
        control = stage in record["stages"] and stage not in record["offered"]
        fault = (
            f"has only run {stage} as a control"
            if control
            else f"hasn't finished {stage} with its latest settings"
        )
        others = ", ".join(sorted(str(done.parent) for done in run_dir.glob(f"{stage}/*/done.json")))
        raise UserError(
            (f"{known}, which this run borrowed, is gone." if known else f"{run} {fault}.")
            + (f" Name a folder to use it; these are finished: {others}" if others else "")
        )

    return whole(epath.Path(pinned(f"{stage} of {run}", choose)))


def whole(path: epath.Path) -> Folder:
    """A finished folder that has all its files."""
    if not (folder := Folder.open(path)) or not folder.finished:
        raise UserError(f"{path} is not a stage's finished folder")
    if damage := folder.damage():
        raise UserError(describe_damage(folder, damage))
    return folder


def describe_damage(folder: Folder, damage: list[str]) -> str:
    more = f" and {len(damage) - 3} more" if len(damage) > 3 else ""
    remedy = f"--redo {folder.stage}" if needs_training(damage) else f"{folder.stage} among its stages"
    return (
        f"in {folder.path}, these are missing or damaged: {', '.join(damage[:3])}{more}. "
        f"Restore them, or run the config that made them with {remedy}."
    )


def needs_training(damage: list[str]) -> bool:
    """Whether a checkpoint is among the files, and not only what can be made again from one."""
    return any("/" in name for name in damage)


def find_trained(source: str, usual: str) -> Folder | None:
    """The stage with a model that `RUN/STAGE/FINGERPRINT` or `RUN/STAGE` names; for `RUN`, its `usual` one."""
    if is_run(path := absolute(source)):
        return borrow(source, usual)
    if path.name in CHECKPOINTS and is_run(path.parent):
        return borrow(str(path.parent), path.name)
    if not (path / "stage.json").exists():
        return None
    if (folder := whole(path)).stage not in CHECKPOINTS:
        raise UserError(f"{source} holds no model; only {', '.join(CHECKPOINTS)} do")
    return folder


def lineage(folder: Folder) -> Iterator[Folder]:
    """The folders of its own run that made its training data, in order, and then itself."""
    names = [folder.inputs.get(key) for key in ("segment", "annotate", "label")]
    policy, start = folder.inputs.get("policy", {}).get("model"), folder.inputs.get("model")
    names = [start, *names] if str(start).startswith("critique/") else names
    name = next((each for each in (*names, policy) if isinstance(each, str)), None)
    if name and (parent := Folder.open(folder.path.parent.parent / name)) and parent.finished:
        yield from lineage(parent)
    yield folder


def absolute(source: str | epath.Path) -> epath.Path:
    path = epath.Path(source).expanduser()
    return path if is_remote(path) else path.resolve()
