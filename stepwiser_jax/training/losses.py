"""Log-probabilities of a batch's targets, and the losses built on them."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stepwiser_jax.model.decoder import Decoder
from stepwiser_jax.ops.kernels import Kernel
from stepwiser_jax.ops.packed import packed_attention
from stepwiser_jax.training.packing import Batch

LOGITS_AT_ONCE = 2**22
"""A row with more logits than this is projected onto the vocabulary in pieces."""


class Baselines(NamedTuple):
    """Log-probabilities [B, T] under other weights, for a loss to compare with."""

    old: Array
    """Under the weights that sampled; NaN while those are still the current ones."""
    reference: Array


@dataclass(frozen=True)
class Loss:
    """Cross-entropy. A loss gives named values per token, of which `loss` is minimised."""

    temperature: float = 1.0
    choices: tuple[int, ...] = ()
    """The ids that restricted tokens were drawn from."""

    def __call__(self, logprobs: Array, batch: Batch, baselines: Baselines) -> dict[str, Array]:
        return {"loss": -logprobs}


@dataclass(frozen=True)
class WeightedLoss(Loss):
    """Cross-entropy, with each token's advantage as its weight."""

    def __call__(self, logprobs: Array, batch: Batch, baselines: Baselines) -> dict[str, Array]:
        return {"loss": -batch.advantages * logprobs}


@dataclass(frozen=True)
class GrpoLoss(Loss):
    """-min(r A, clip(r, 1 - low, 1 + high) A) + kl * k3, where r is the ratio to the sampling weights.

    Where A < 0, r is also capped at `ratio_cap`. k3 = q - log q - 1, with q = reference / current.
    """

    clip_low: float = 0.2
    clip_high: float = 0.28
    ratio_cap: float = 3.0
    kl: float = 0.0

    def __call__(self, logprobs: Array, batch: Batch, baselines: Baselines) -> dict[str, Array]:
        old = jnp.where(jnp.isnan(baselines.old), jax.lax.stop_gradient(logprobs), baselines.old)
        ratio = jnp.exp(jnp.clip(logprobs - old, -20, 20))
        clipped = jnp.where(
            batch.advantages > 0,
            jnp.minimum(ratio, 1 + self.clip_high),
            jnp.clip(ratio, 1 - self.clip_low, self.ratio_cap),
        )
        values = {
            "loss": -batch.advantages * clipped,
            "clipped": (clipped != ratio) & (batch.advantages != 0),
            "sampler_gap": jnp.where(
                jnp.isnan(batch.sampled_logprobs), 0, jnp.abs(old - batch.sampled_logprobs)
            ),
        }
        if self.kl:
            log_q = jnp.clip(baselines.reference - logprobs, -20, 20)
            values["kl"] = jnp.expm1(log_q) - log_q
            values["loss"] += self.kl * values["kl"]
        return values


def group_advantages(rewards: np.ndarray, divide: bool = True) -> np.ndarray:
    """(reward - mean) / deviation within each row of [groups, size]; exactly 0 where all are equal."""
    deviation = rewards.std(axis=1, ddof=1, keepdims=True) + 1e-6 if divide else 1
    scaled = (rewards - rewards.mean(axis=1, keepdims=True)) / deviation
    return np.where(np.ptp(rewards, axis=1, keepdims=True) > 0, scaled, 0)


def target_logprobs(
    decoder: Decoder, batch: Batch, loss: Loss, remat: bool, kernel: Kernel = "plain"
) -> Array:
    """[B, T], 0 where nothing is trained. Logits exist for one piece of the rows at a time."""
    attend = packed_attention(decoder.mesh, kernel, batch.reach, batch.positions, decoder.arch.window)
    hidden, _ = decoder(batch.tokens, batch.positions, attend, remat=remat)
    rows, length = batch.tokens.shape
    is_choice = np.isin(np.arange(decoder.arch.vocabulary), loss.choices)

    def score(hidden: Array, targets: Array, trained: Array, restricted: Array) -> Array:
        logits = decoder.logits(hidden) / loss.temperature
        if loss.choices:
            logits = jnp.where(restricted[..., None] & ~is_choice, -jnp.inf, logits)
        chosen = jax.vmap(_take)(logits, targets)
        return jnp.where(trained, chosen - jax.nn.logsumexp(logits, axis=-1), 0)

    inputs = (hidden, batch.targets, batch.trained, batch.restricted)
    size = max(LOGITS_AT_ONCE // decoder.arch.vocabulary, min(512, length // 16), 64)
    if length <= size:
        return score(*inputs)

    @jax.checkpoint
    def score_piece(piece: tuple[Array, ...]) -> Array:
        return jax.lax.cond(piece[2].any(), score, lambda *_: jnp.zeros((rows, size)), *piece)

    # Trained tokens move to the front of their row, so the pieces after them are skipped.
    order = jnp.argsort(~batch.trained, axis=1)

    def in_pieces(values: Array) -> Array:
        values = _take(values, order)
        values = jnp.pad(values, [(0, 0), (0, -length % size)] + [(0, 0)] * (values.ndim - 2))
        return values.reshape(rows, -1, size, *values.shape[2:]).swapaxes(0, 1)

    scored = jax.lax.map(score_piece, tuple(map(in_pieces, inputs))).swapaxes(0, 1).reshape(rows, -1)
    return _take(scored, jnp.argsort(order, axis=1))


def _take(rows: Array, indices: Array) -> Array:
    """Each row at its own indices. They are distinct, so the gradient has no sums to put in order."""
    return jax.vmap(lambda row, at: row.at[at].get(unique_indices=True))(rows, indices)
