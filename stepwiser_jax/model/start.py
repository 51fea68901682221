"""The model that a run starts from."""

from collections.abc import Iterable
from typing import Any, Self

import pydantic
from jax.sharding import Mesh

from stepwiser_jax.model import huggingface
from stepwiser_jax.model.architecture import TRAINING, shardings
from stepwiser_jax.model.model import Model, Precision
from stepwiser_jax.model.scratch import ScratchConfig, create
from stepwiser_jax.runtime.settings import Settings


class ModelConfig(Settings):
    source: str | None = None
    """A Hub id or a folder, with safetensors weights and a chat template."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. A run keeps to the commit that it first resolved."""
    scratch: ScratchConfig | None = None
    """A Llama with random weights and a new sentencepiece tokenizer, in place of `source`."""
    precision: Precision = "auto"
    """Of matrix products and the KV cache. `auto` is float32 on CPU and bfloat16 elsewhere. Master weights are
    always float32."""

    @pydantic.model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.source is None) == (self.scratch is None):
            raise ValueError("set exactly one of source and scratch, and the other to null")
        if self.revision and not self.source:
            raise ValueError("revision needs a source")
        return self


class StartingModel:
    """Fetches the model and checks that it fits the mesh, but loads no weights until asked."""

    def __init__(self, config: ModelConfig, mesh: Mesh, seed: int) -> None:
        self._scratch, self._mesh, self._seed = config.scratch, mesh, seed
        self.identity: Any
        if config.scratch:
            arch, self.identity = (
                config.scratch.architecture(config.scratch.vocabulary),
                config.scratch.identity(),
            )
        else:
            assert config.source
            self._folder = huggingface.fetch(config.source, config.revision)
            arch, self.identity = huggingface.inspect(self._folder)[0], huggingface.content_hash(self._folder)
        shardings(arch, mesh, TRAINING)

    def load(self, texts: Iterable[str]) -> Model:
        """`texts` train the tokenizer of a model from scratch."""
        if self._scratch:
            return create(self._scratch, texts, self._mesh, self._seed)
        return huggingface.load(self._folder, self._mesh)
