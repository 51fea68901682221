"""Finds and removes the folders that a run no longer uses."""

from collections.abc import Collection
from typing import NamedTuple

from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store.files import writing
from stepwiser_jax.store.folders import CHECKPOINTS, STORES, Folder, file_sizes
from stepwiser_jax.store.runs import read_run

_BORROWABLE = ("segment", "annotate", *STORES, *CHECKPOINTS)
"""They hold rollouts or checkpoints, which another run may borrow."""


class Unused(NamedTuple):
    name: str
    size: int
    removable: bool


def unused_folders(run_dir: epath.Path, stages: Collection[str], named: Collection[str]) -> list[Unused]:
    """Those with rollouts or checkpoints are removable only if they, or their stage, are `named`."""
    record = read_run(run_dir)
    used = {*record["stages"].values(), *record["offered"].values(), *record["uses"]}
    paths = {
        f"{stage}/{path.name}": path
        for stage in stages
        for path in sorted(run_dir.glob(f"{stage}/*"), key=str)
    }
    unused = {name: path for name, path in paths.items() if name not in used and path.is_dir()}
    for name in set(named) - {*stages, *unused}:
        raise UserError(f"the run still uses {name}" if name in paths else f"{run_dir} has no folder {name}")
    kept = {
        name
        for name in unused
        if name.startswith(_BORROWABLE) and not {name, name.partition("/")[0]} & {*named}
    }
    # A folder of format 1 would be made again under another name, which the judge that rests on it doesn't know.
    judges = (Folder.open(paths[name]) for name in kept if name.startswith("train_judge/"))
    kept |= {judge.inputs["label"] for judge in judges if judge and "version_1" in judge.record} - {*named}
    return [Unused(name, sum(file_sizes(path).values()), name not in kept) for name, path in unused.items()]


def remove(path: epath.Path) -> None:
    """What is left by an interruption is an unfinished folder, and never a finished one with gaps."""
    with writing(path):
        for marker in (path / "done.json", *path.glob("*-*.json")):
            marker.unlink(missing_ok=True)
        path.rmtree()
