"""Sharded gradient steps with accumulation. Master weights and optimiser state are float32."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stepwiser_jax.model.architecture import TRAINING, Weights, shardings
from stepwiser_jax.model.attention import packed_kernel
from stepwiser_jax.model.decoder import Decoder
from stepwiser_jax.model.kernels import Attention
from stepwiser_jax.model.model import Model, Precision, compute_dtype
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import BATCH, replicas
from stepwiser_jax.runtime.settings import SPEED_ONLY, Settings
from stepwiser_jax.training.losses import Baselines, Loss, target_logprobs
from stepwiser_jax.training.packing import Batch, stack


class TrainerConfig(Settings):
    learning_rate: PositiveFloat = 1e-5
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_updates: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.01
    max_gradient_norm: PositiveFloat = 1.0
    micro_batch: Annotated[PositiveInt, SPEED_ONLY] = 1
    """Packed rows per data x fsdp slice in one forward pass; gradients accumulate over the rest."""
    remat: Annotated[bool, SPEED_ONLY] = True
    """Recompute each layer in the backward pass: far less memory for a third more arithmetic."""
    attention: Annotated[Attention, SPEED_ONLY] = "auto"
    checkpoint_minutes: Annotated[NonNegativeFloat, SPEED_ONLY] = 10.0


def make_optimiser(config: TrainerConfig, updates: int) -> optax.GradientTransformation:
    decay = optax.cosine_decay_schedule(1.0, max(1, updates - config.warmup_updates))

    def rate(update: Any) -> Array:
        warm = jnp.minimum(1, (update + 1) / (config.warmup_updates + 1))
        decayed = decay(jnp.maximum(0, update - config.warmup_updates)) if config.schedule == "cosine" else 1
        return config.learning_rate * warm * decayed

    clip = optax.clip_by_global_norm(config.max_gradient_norm)
    return optax.chain(clip, optax.adamw(rate, weight_decay=config.weight_decay))


class Trainer:
    """Takes over the model's weights: each update frees the arrays that held them before."""

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        config: TrainerConfig,
        loss: Loss,
        updates: int,
        precision: Precision = "auto",
    ) -> None:
        self.config, self.arch, self.tokenizer, self.weights = (
            config,
            model.arch,
            model.tokenizer,
            model.weights,
        )
        self.tokens_processed = 0
        self._rows, self._by_row = (
            config.micro_batch * replicas(mesh),
            NamedSharding(mesh, PartitionSpec(BATCH)),
        )
        optimiser, dtype = make_optimiser(config, updates), compute_dtype(precision, mesh)
        kernel = packed_kernel(config.attention, model.arch, mesh, dtype)
        placed, everywhere = shardings(model.arch, mesh, TRAINING), NamedSharding(mesh, PartitionSpec())
        state_placed = optax.tree_map_params(
            optimiser,
            lambda _, sharding: sharding,
            jax.eval_shape(optimiser.init, model.weights),
            placed,
            transform_non_params=lambda _: everywhere,
        )
        self.state = jax.jit(optimiser.init, out_shardings=state_placed)(model.weights)

        def logprobs(weights: Weights, batch: Batch) -> Array:
            return target_logprobs(
                Decoder(model.arch, weights, mesh, dtype), batch, loss, config.remat, kernel
            )

        def totals(weights: Weights, batch: Batch, baselines: Baselines) -> tuple[Array, dict[str, Array]]:
            values = loss(logprobs(weights, batch), batch, baselines)
            sums = {name: jnp.where(batch.trained, value, 0).sum() for name, value in values.items()}
            return sums["loss"], sums

        @partial(jax.jit, donate_argnames="gradient", out_shardings=(placed, everywhere))
        def accumulate(
            gradient: Weights, weights: Weights, batch: Batch, baselines: Baselines
        ) -> tuple[Any, Any]:
            more, sums = jax.grad(totals, has_aux=True)(weights, batch, baselines)
            return optax.tree.add(gradient, more), sums

        @partial(
            jax.jit, donate_argnames=("weights", "state"), out_shardings=(placed, state_placed, everywhere)
        )
        def apply(weights: Weights, state: Any, gradient: Weights, tokens: Array) -> tuple[Any, Any, Array]:
            gradient = optax.tree.scale(1 / tokens, gradient)
            changes, state = optimiser.update(gradient, state, weights)
            return optax.apply_updates(weights, changes), state, optax.tree.norm(gradient)

        self._logprobs = jax.jit(logprobs, out_shardings=self._by_row)
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=placed)
        self._accumulate, self._apply = accumulate, apply

    @property
    def model(self) -> Model:
        return Model(self.arch, self.weights, self.tokenizer)

    def micro_batches(self, rows: Sequence[Batch]) -> list[Batch]:
        self.tokens_processed += sum(int((row.positions > 0).sum()) + 1 for row in rows)
        return jax.device_put(list(stack(rows, self._rows)), self._by_row)

    def baselines(self, batch: Batch, old: bool = False, reference: Weights | None = None) -> Baselines:
        """With `old`, records the log-probabilities under the current weights, for use after they change."""
        unset = jax.device_put(np.full(batch.tokens.shape, np.nan, np.float32), self._by_row)
        return Baselines(
            self._logprobs(self.weights, batch) if old else unset,
            self._logprobs(reference, batch) if reference else unset,
        )

    def gradient(self, batches: Sequence[tuple[Batch, Baselines]]) -> tuple[Weights, dict[str, float]]:
        """The gradient of the summed loss, and the sum of each of the loss's values."""
        gradient, parts = self._zeros(self.weights), []
        for batch, baselines in batches:
            gradient, sums = self._accumulate(gradient, self.weights, batch, baselines)
            parts.append(sums)
        total: Counter[str] = Counter()
        for sums in jax.device_get(parts):
            total.update({name: value.item() for name, value in sums.items()})
        return gradient, dict(total)

    def update(self, batches: Sequence[tuple[Batch, Baselines]], tokens: int) -> dict[str, float]:
        """One optimiser step on the loss averaged over `tokens`, the count for the whole batch.

        Returns the summed values and `gradient_norm`.
        """
        gradient, sums = self.gradient(batches)
        self.weights, self.state, norm = self._apply(
            self.weights, self.state, gradient, np.float32(max(tokens, 1))
        )
        if not np.isfinite(float(norm)):
            raise UserError("training diverged: the gradient is not finite. Lower the learning rate.")
        return {**sums, "gradient_norm": float(norm)}
