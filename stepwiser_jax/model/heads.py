"""Spreads attention over a tensor axis that doesn't divide the KV heads.

Each KV head is copied, and its query heads are dealt out among the copies. Where they don't come out even,
heads of zeros fill the gaps. The model computes the same function, and gradients flow back to the original.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from stepwiser_jax.model.architecture import Architecture, Weights, shardings


def spread(arch: Architecture, mesh: Mesh) -> Architecture:
    kv_heads = math.lcm(arch.kv_heads, mesh.shape["tensor"])
    group = math.ceil(arch.heads / kv_heads)
    return dataclasses.replace(arch, kv_heads=kv_heads, heads=kv_heads * group)


def spread_weights(weights: Weights, arch: Architecture, mesh: Mesh, rules: dict[str, str]) -> Weights:
    """The weights of `spread(arch, mesh)`, sharded by `rules`. Call it inside a jitted function."""
    if (wide := spread(arch, mesh)) == arch:
        return weights
    copies, placed = wide.kv_heads // arch.kv_heads, shardings(wide, mesh, rules)

    def deal(queries: Array) -> Array:
        """[KV, G, ...] to [wide KV, wide G, ...]"""
        gaps = [(0, 0), (0, copies * wide.group - arch.group)] + [(0, 0)] * (queries.ndim - 2)
        return jnp.pad(queries, gaps).reshape(wide.kv_heads, wide.group, *queries.shape[2:])

    def convert(name: str, weight: Array) -> Array:
        if "_qkv" in name:
            return jnp.concatenate([deal(weight[:, :-2]), jnp.repeat(weight[:, -2:], copies, axis=0)], axis=1)
        return jnp.moveaxis(deal(jnp.moveaxis(weight, 0, -1)), -1, 0) if name.endswith("_out") else weight

    return jax.lax.with_sharding_constraint({name: convert(name, w) for name, w in weights.items()}, placed)
