"""The architectures that a config trains, found with no weights and no network."""

from pathlib import Path

import huggingface_hub
from etils import epath

from stepwiser_jax.config import Config
from stepwiser_jax.model.architecture import Architecture
from stepwiser_jax.model.huggingface import read_architecture
from stepwiser_jax.model.weight_files import read_json
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.stages.reuse import borrow
from stepwiser_jax.training.checkpoints import load_architecture

_PAPERS_MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": Architecture(
        "qwen2", 28, 1536, 8960, 12, 2, 128, 151936, 151665, 32768, True
    ),
    "Qwen/Qwen2.5-7B-Instruct": Architecture(
        "qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 151665, 32768, False
    ),
}


def architectures(config: Config) -> tuple[Architecture, Architecture]:
    """The policy's and the judge's."""
    if lender := config.reuse.annotations or config.reuse.policy:
        policy = load_architecture(borrow(lender, "sft").path / "latest")
    elif scratch := config.model.scratch:
        policy = scratch.architecture(scratch.vocabulary)
    else:
        policy = _published(config.model.source or "", config.model.revision)
    if not (judge := config.reuse.judge):
        return policy, policy
    if (epath.Path(judge).expanduser() / "run.json").exists():
        return policy, load_architecture(borrow(judge, "train_judge").path / "best")
    name, _, revision = judge.partition("@")
    return policy, _published(name, revision or None)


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
