"""Attention without a cache, over rows that pack several sequences."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from stepwiser_jax.model.decoder import Attend, project

QUERY_BLOCK = 1024
"""Longer rows are attended to in blocks, so that scores are never held for length x length."""


def packed_attention(reach: Array) -> Attend:
    """Causal attention in which the token at index i of a row is seen by those from i up to `reach[i]`.

    With a prefix tree laid out depth first, `reach` [B, T] is where each token's subtree ends.
    """
    index = jnp.arange(reach.shape[1])

    def block(q: Array, k: Array, v: Array, at: slice) -> Array:
        k, v = k[:, : at.stop], v[:, : at.stop]
        visible = (index[: at.stop] <= index[at, None]) & (index[at, None] < reach[:, None, : at.stop])
        # Batch axes first and one matrix per KV head: any other order makes XLA transpose the scores.
        q, k, v = q[:, at].transpose(0, 2, 3, 1, 4), k.swapaxes(1, 2), v.swapaxes(1, 2)
        scores = project("bkgtd,bksd->bkgts", q, k) + jnp.where(visible, 0, -jnp.inf)[:, None, None]
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        return (project("bkgts,bksd->bkgtd", weights, v) / weights.sum(axis=-1, keepdims=True)).transpose(
            0, 3, 1, 2, 4
        )

    def attend(q: Array, k: Array, v: Array, cache: None) -> tuple[Array, None]:
        if q.shape[1] <= QUERY_BLOCK:
            return block(q, k, v, slice(None)), None
        parts = (slice(start, start + QUERY_BLOCK) for start in range(0, q.shape[1], QUERY_BLOCK))
        blocks = [jax.checkpoint(partial(block, at=part))(q, k, v) for part in parts]
        return jnp.concatenate(blocks, axis=1), None

    return attend
