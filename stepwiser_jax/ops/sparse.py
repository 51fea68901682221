"""Packed attention for scoring on a CPU. It visits only the blocks of keys that a block of queries can see, so a
row of several solutions costs what they would apart. Its loops have traced lengths, so it has no gradient."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from stepwiser_jax.ops.kernels import Attend, Kernel, platform_of
from stepwiser_jax.ops.linear import project
from stepwiser_jax.ops.packed import packed_attention
from stepwiser_jax.runtime.mesh import BATCH, HEADS

BLOCK = 64
_UNSEEN = -1e30


def scoring_attention(
    mesh: Mesh, kernel: Kernel, reach: Array, positions: Array, window: int | None
) -> Attend:
    """As `packed_attention`, for rows of whole blocks."""
    if platform_of(mesh) != "cpu" or kernel != "plain":
        return packed_attention(mesh, kernel, reach, positions, window)

    @jax.shard_map(mesh=mesh, in_specs=(HEADS,) * 3 + (P(BATCH),) * 2, out_specs=HEADS, check_vma=False)
    def rows(*arrays: Array) -> Array:
        return jax.lax.map(lambda row: _row(window, *row), arrays)

    return lambda q, k, v, _: (rows(q, k, v, reach, positions), None)


def _row(window: int | None, q: Array, k: Array, v: Array, reach: Array, positions: Array) -> Array:
    count = len(reach) // BLOCK
    # [blocks, KV, BLOCK, ...]. Products this small are slower in bfloat16.
    q, k, v = (x.reshape(count, BLOCK, *x.shape[1:]).swapaxes(1, 2).astype(jnp.float32) for x in (q, k, v))
    index, reach, positions = (x.reshape(count, BLOCK) for x in (jnp.arange(len(reach)), reach, positions))

    def attend(at: Array) -> Array:
        seen = (index[:, 0] <= index[at, 0]) & (index[at, 0] < reach.max(axis=1))
        blocks, queries, own = jnp.argsort(~seen), q[at], index[at][:, None]

        def add(turn: Array, total: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (peak, weight, weighted), block = total, blocks[turn]
            visible = (index[block] <= own) & (own < reach[block])
            if window:
                visible &= positions[at][:, None] - positions[block] < window
            scores = project("ktgd,ksd->ktgs", queries, k[block]) + jnp.where(visible, 0, -jnp.inf)[:, None]
            higher = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - higher), jnp.exp(peak - higher)
            more = project("ktgs,ksd->ktgd", weights, v[block])
            return higher, weight * decay + weights.sum(axis=-1, keepdims=True), weighted * decay + more

        none = jnp.zeros((*queries.shape[:-1], 1))
        _, weight, weighted = jax.lax.fori_loop(
            0, seen.sum(), add, (none + _UNSEEN, none, jnp.zeros_like(queries))
        )
        return weighted / weight

    attended = jax.lax.map(attend, jnp.arange(count)).swapaxes(1, 2)
    return attended.reshape(-1, *attended.shape[2:])
