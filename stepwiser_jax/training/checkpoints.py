"""Orbax checkpoints that describe themselves: a folder holds the architecture, tokenizer and weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh

from stepwiser_jax.model.architecture import TRAINING, Architecture, describe, shardings
from stepwiser_jax.model.model import Model
from stepwiser_jax.model.tokenizer import Tokenizer
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.store import is_remote, read_record, write_record


class Checkpoints:
    """Keeps the newest step that was saved in `folder`. Orbax never offers a half-written one."""

    def __init__(self, folder: epath.Path, model: Model) -> None:
        if not (folder / "model.json").exists():
            model.tokenizer.save(folder / "tokenizer")
            description = {
                "architecture": dataclasses.asdict(model.arch),
                "stop_ids": sorted(model.tokenizer.stop_ids),
            }
            write_record(folder / "model.json", description)
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(_steps(folder), options=options)

    @property
    def step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, notes: dict[str, Any], **trees: Any) -> None:
        """Returns once the arrays are copied, and writes them in the background."""
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        self._manager.save(step, args=ocp.args.Composite(notes=ocp.args.JsonSave(notes), **items), force=True)

    def restore(self, **like: Any) -> Any:
        """`notes` and the named trees, whatever mesh wrote them.

        They replace the given trees, which are freed first: the devices may not have room for both.
        """
        arrays = jax.tree.leaves(like)
        like = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), like
        )
        for array in arrays:
            array.delete()
        return _restore(self._manager, notes=ocp.args.JsonRestore(), **_like(like))

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def close(self) -> None:
        self._manager.close()


def load_model(folder: epath.Path, mesh: Mesh) -> Model:
    description = read_record(folder / "model.json")
    fields = description["architecture"]
    arch = Architecture(**fields | {"rope_scaling": fields["rope_scaling"] and tuple(fields["rope_scaling"])})
    placed = shardings(arch, mesh, TRAINING)
    weights = {
        name: jax.ShapeDtypeStruct(weight.shape, jnp.float32, sharding=placed[name])
        for name, weight in describe(arch).items()
    }
    with ocp.CheckpointManager(_steps(folder), options=ocp.CheckpointManagerOptions(create=False)) as manager:
        restored = _restore(manager, **_like({"weights": weights}))
    return Model(arch, restored["weights"], Tokenizer.load(folder / "tokenizer", description["stop_ids"]))


def _steps(folder: epath.Path) -> epath.Path:
    # Orbax wants an absolute path, but resolving gs://bucket would turn it into a local one.
    return (folder if is_remote(folder) else folder.resolve()) / "steps"


def _like(trees: dict[str, Any]) -> dict[str, Any]:
    return {name: ocp.args.StandardRestore(tree) for name, tree in trees.items()}


def _restore(manager: Any, **items: Any) -> Any:
    try:
        return manager.restore(manager.latest_step(), args=ocp.args.Composite(**items))
    except Exception as error:  # Orbax passes on TensorStore's errors as plain exceptions.
        raise UserError(f"can't restore the checkpoint in {manager.directory}: {str(error)[:300]}") from error
