"""The paged KV cache on the devices, and attention over it. No other module knows its layout."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from stepwiser_jax.model.architecture import Architecture
from stepwiser_jax.model.decoder import Attend, project
from stepwiser_jax.runtime.mesh import BATCH, replicas

LayerCache = tuple[Array, Array]
"""Keys and values, each [KV, pages, page size, D]. Each replica has pages of its own, numbered from 0."""

NOWHERE = 2**30
"""A page or row index that is out of range, so that what is written there is dropped."""

_PAGES, _HEADS, _ROWS = P("tensor", BATCH), P(BATCH, None, "tensor"), P(BATCH)


class Reads(NamedTuple):
    """Tiles of queries that read the same pages. Within a replica, a query is numbered row * T + column."""

    queries: Array
    """[tiles, width]"""
    pages: Array
    """[tiles, longest]"""
    limits: Array
    """[tiles, width]: how many keys each query sees, from the start of the tile's pages."""


def empty_cache(arch: Architecture, mesh: Mesh, pages: int, page_size: int, dtype: str) -> list[LayerCache]:
    shape, sharding = (
        (arch.kv_heads, replicas(mesh) * pages, page_size, arch.head_size),
        NamedSharding(mesh, _PAGES),
    )
    return [
        (jnp.zeros(shape, dtype, device=sharding), jnp.zeros(shape, dtype, device=sharding))
        for _ in range(arch.layers)
    ]


def copy_pages(mesh: Mesh, cache: list[LayerCache], sources: Array, targets: Array) -> list[LayerCache]:
    @jax.shard_map(mesh=mesh, in_specs=(_PAGES, _ROWS, _ROWS), out_specs=_PAGES)
    def copy(cache: list[LayerCache], sources: Array, targets: Array) -> list[LayerCache]:
        return jax.tree.map(lambda pool: pool.at[:, targets].set(pool[:, sources], mode="drop"), cache)

    return copy(cache, sources, targets)


def paged_attention(mesh: Mesh, pages: Array, offsets: Array, reads: Sequence[Reads]) -> Attend:
    """Writes each token's key and value at `pages` and `offsets` [B, T], then attends to all of `reads`."""

    @jax.shard_map(
        mesh=mesh,
        in_specs=(_HEADS, _HEADS, _HEADS, _PAGES, _ROWS, _ROWS, _ROWS),
        out_specs=(_HEADS, _PAGES),
        check_vma=False,
    )
    def attend(
        q: Array, k: Array, v: Array, cache: LayerCache, pages: Array, offsets: Array, reads: Sequence[Reads]
    ) -> tuple[Array, LayerCache]:
        heads = jnp.arange(k.shape[2])
        at = heads, pages[..., None], offsets[..., None]
        cache = cache[0].at[at].set(k, mode="drop"), cache[1].at[at].set(v, mode="drop")
        queries = q.reshape(-1, *q.shape[2:])
        total = _Softmax(
            jnp.full(queries.shape[:-1], _UNSEEN), jnp.zeros(queries.shape[:-1]), jnp.zeros(queries.shape)
        )
        for read in reads:
            total = _read(queries, cache, read, total)
        return (total.weighted / jnp.maximum(total.weight, 1e-30)[..., None]).reshape(q.shape), cache

    return lambda q, k, v, cache: attend(q, k, v, cache, pages, offsets, reads)


_UNSEEN = -1e30  # Finite, so that a query with nothing to read gives 0 and not NaN.
_LONE_BLOCKS, _SHARED_BLOCKS = (32, 64), (128, 8)
"""Keys in a block and blocks in a turn of the loop, for tiles of one query and of many."""


class _Softmax(NamedTuple):
    """A softmax-weighted sum in progress for each query head, to which keys can be added in any order."""

    peak: Array
    """[queries, KV, G]: the highest score so far."""
    weight: Array
    """[queries, KV, G]: the sum of exp(score - peak)."""
    weighted: Array
    """[queries, KV, G, D]: the values, summed with those weights."""


def _read(queries: Array, cache: LayerCache, reads: Reads, total: _Softmax) -> _Softmax:
    """Adds the keys of `reads` to `total`.

    Each tile's pages are cut into blocks, and a loop takes the blocks of all tiles a few at a time. Its
    length is traced, so the cost follows the tokens that exist and one long row doesn't slow the others.
    """
    kv_heads, _, page_size, head_size = cache[0].shape
    tiles, width = reads.queries.shape
    keys_wanted, at_once = _LONE_BLOCKS if width == 1 else _SHARED_BLOCKS
    span = min(max(1, keys_wanted // page_size), reads.pages.shape[1])
    block_keys, at_once = span * page_size, min(at_once, tiles)
    counts = -(-reads.limits.max(axis=1) // block_keys)
    ends = jnp.cumsum(counts)

    def add_blocks(turn: Array, total: _Softmax) -> _Softmax:
        item = turn * at_once + jnp.arange(at_once)
        # Items past the last get blocks past the last tile's end, where nothing is visible.
        tile = jnp.minimum(jnp.searchsorted(ends, item, side="right", method="compare_all"), tiles - 1)
        block = (item - (ends - counts)[tile])[:, None]
        pages = reads.pages.at[tile[:, None], block * span + jnp.arange(span)].get(mode="clip")
        k, v = (
            pool.at[jnp.arange(kv_heads)[:, None], pages[:, None]]
            .get(mode="clip")
            .reshape(at_once, kv_heads, block_keys, head_size)
            for pool in cache
        )
        # Everything below is [blocks, KV, width, G, ...].
        at = reads.queries[tile][:, None], jnp.arange(kv_heads)[:, None]
        visible = (block * block_keys + jnp.arange(block_keys))[:, None] < reads.limits[tile][..., None]
        # Keys as the left operand, which XLA's CPU kernel doesn't repack.
        scores = jnp.moveaxis(
            jax.lax.optimization_barrier(project("nksd,nkwgd->nkswg", k, queries[at])), 2, -1
        )
        scores += jnp.where(visible, 0, -jnp.inf)[:, None, :, None]
        peak = total.peak.at[at].max(scores.max(axis=-1), mode="drop")
        weights, decay = jnp.exp(scores - peak[at][..., None]), jnp.exp(total.peak - peak)
        return _Softmax(
            peak,
            (total.weight * decay).at[at].add(weights.sum(axis=-1), mode="drop"),
            (total.weighted * decay[..., None])
            .at[at]
            .add(project("nkwgs,nksd->nkwgd", weights, v), mode="drop"),
        )

    return jax.lax.fori_loop(0, -(-ends[-1] // at_once), add_blocks, total)
