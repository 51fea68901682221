"""The architectures that a config trains, found with no weights and no network."""

from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from stepwiser_jax.config import Config
from stepwiser_jax.model.architecture import Architecture
from stepwiser_jax.model.checkpoints import load_architecture
from stepwiser_jax.model.huggingface import read_architecture, split_revision
from stepwiser_jax.model.weight_files import read_json
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.store.runs import borrow, checkpoint_of, find_trained

_PAPERS_MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": Architecture(
        "qwen2", 28, 1536, 8960, 12, 2, 128, 151936, 151665, 32768, True
    ),
    "Qwen/Qwen2.5-7B-Instruct": Architecture(
        "qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 151665, 32768, False
    ),
}


class Shapes(NamedTuple):
    policy: Architecture
    judge: Architecture
    teacher: Architecture | None
    """If the run's own devices serve it."""
    guide: Architecture | None = None
    """Of `reuse.trained_judge`."""


def architectures(config: Config) -> Shapes:
    if lender := config.reuse.lender:
        policy = load_architecture(borrow(lender, "sft").path / "latest")
    elif scratch := config.model.scratch:
        policy = scratch.architecture(scratch.vocabulary)
    else:
        policy = _published(config.model.source or "", config.model.revision)
    judge = _named(config.reuse.judge) if config.reuse.judge else policy
    teacher = config.segment.teacher
    return Shapes(
        policy,
        judge.with_classes(config.judge.classes) if config.judge.kind == "classifier" else judge,
        _named(teacher.model) if teacher and not teacher.url and config.computes("segment") else None,
        _named(config.reuse.trained_judge) if config.reuse.trained_judge else None,
    )


def _named(source: str) -> Architecture:
    if stored := find_trained(source, "train_judge"):
        return load_architecture(checkpoint_of(stored))
    return _published(*split_revision(source))


def _published(source: str, revision: str | None) -> Architecture:
    if (folder := Path(source).expanduser()).is_dir():
        return read_architecture(read_json(folder / "config.json"))
    if isinstance(
        cached := huggingface_hub.try_to_load_from_cache(source, "config.json", revision=revision), str
    ):
        return read_architecture(read_json(Path(cached)))
    if source not in _PAPERS_MODELS:
        raise UserError(
            f"plan needs the config.json of {source}. Fetch it once: hf download {source} config.json"
        )
    return _PAPERS_MODELS[source]
