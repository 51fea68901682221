"""Paged attention as a Pallas kernel for TPUs. JAX's paged kernels have no tiles and give no log-sum-exp."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from stepwiser_jax.ops.paged.reads import UNSEEN, LayerCache, Reads, Softmax, head_index

_BLOCK_KEYS = 256


def read_pallas(queries: Array, cache: LayerCache, reads: Reads, total: Softmax) -> Softmax:
    """Adds the keys of `reads` to `total`. Each step of the grid streams one tile's pages from HBM."""
    kv_heads, _, page_size, head_size = cache[0].shape
    (tiles, width), group = reads.queries.shape, queries.shape[2]
    span, rows = max(1, _BLOCK_KEYS // page_size), width * group
    lengths = reads.limits.max(axis=1)
    blocks = -(-lengths // (span * page_size))
    q = queries[head_index(reads.queries, kv_heads)].reshape(tiles, kv_heads, rows, head_size)
    limits, pages = jnp.repeat(reads.limits, group, axis=1)[..., None], reads.pages[:, None]

    def of_tile(array: Any, ahead: int = 0, **options: Any) -> pl.BlockSpec:
        rest = array.shape[1:]
        return pl.BlockSpec(
            (None, *rest),
            lambda tile, *_: (jnp.minimum(tile + ahead, tiles - 1), *[0] * len(rest)),
            **options,
        )

    sums = [jax.ShapeDtypeStruct((*q.shape[:3], size), jnp.float32) for size in (1, 1, head_size)]
    buffer = pltpu.VMEM((2, kv_heads, span, page_size, head_size), cache[0].dtype)
    peak, weight, weighted = pl.pallas_call(
        _kernel,
        out_shape=sums,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(tiles,),
            in_specs=[
                of_tile(pages, memory_space=pltpu.SMEM),
                of_tile(pages, ahead=1, memory_space=pltpu.SMEM),
                of_tile(q),
                of_tile(limits),
                *[pl.BlockSpec(memory_space=pl.ANY)] * 2,
            ],
            out_specs=list(map(of_tile, sums)),
            scratch_shapes=[buffer, buffer, pltpu.SemaphoreType.DMA((2,))],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="paged_tile_attention",
    )(jnp.pad(-(-lengths // page_size), 1), jnp.cumsum(blocks) - blocks, pages, pages, q, limits, *cache)
    heads = (tiles, kv_heads, width, group)
    parts = Softmax(peak.reshape(heads), weight.reshape(heads), weighted.reshape(*heads, head_size))
    return total.add(reads.queries, parts)


def _kernel(page_counts: Any, blocks_before: Any, *refs: Any) -> None:
    """`page_counts` is by tile, with a 0 at each end. Two buffers take turns, across tiles too."""
    pages, next_pages, q, limits, keys, values, peak, weight, weighted, key_buffer, value_buffer, arrived = (
        refs
    )
    tile = pl.program_id(0)
    previous_count, count, next_count = (page_counts[tile + at] for at in range(3))
    _, kv_heads, span, page_size, head_size = key_buffer.shape
    blocks, first = pl.cdiv(count, span), blocks_before[tile]

    def transfer(action: str, table: Any, count: Array, block: Any, side: Array) -> None:
        """Starts, or waits for, the copies of those pages of a block that exist."""

        @pl.loop(0, jnp.clip(count - block * span, 0, span))
        def copy_page(at: Array) -> None:
            page = table[0, block * span + at]
            for pool, buffer in ((keys, key_buffer), (values, value_buffer)):
                getattr(
                    pltpu.make_async_copy(pool.at[:, page], buffer.at[side, :, at], arrived.at[side]), action
                )()

    @pl.when(tile == 0)
    def clear() -> None:  # What no copy overwrites gets weight 0, so it must be finite.
        value_buffer[...] = jnp.zeros(value_buffer.shape, value_buffer.dtype)

    @pl.when(previous_count == 0)
    def start_unless_started() -> None:
        transfer("start", pages, count, 0, first % 2)

    peak[...] = jnp.full(peak.shape, UNSEEN, jnp.float32)
    weight[...], weighted[...] = jnp.zeros(weight.shape, jnp.float32), jnp.zeros(weighted.shape, jnp.float32)

    @pl.loop(0, blocks)
    def add_block(block: Array) -> None:
        side, last = (first + block) % 2, block == blocks - 1
        transfer("start", pages, count, block + 1, 1 - side)
        transfer("start", next_pages, jnp.where(last, next_count, 0), 0, 1 - side)
        transfer("wait", pages, count, block, side)
        shape = (q.shape[1], span * page_size)
        visible = block * shape[1] + jax.lax.broadcasted_iota(jnp.int32, shape, 1) < limits[...]
        for head in range(kv_heads):
            k, v = (buffer[side, head].reshape(-1, head_size) for buffer in (key_buffer, value_buffer))
            scores = jax.lax.dot_general(
                q[head], k, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
            )
            scores = jnp.where(visible, scores, -math.inf)
            higher = jnp.maximum(peak[head], scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - higher), jnp.exp(peak[head] - higher)
            peak[head] = higher
            weight[head] = weight[head] * decay + weights.sum(axis=-1, keepdims=True)
            more = jnp.dot(weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
            weighted[head] = weighted[head] * decay + more
