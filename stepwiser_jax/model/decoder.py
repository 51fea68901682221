"""One decoder for Llama, Qwen2 and Qwen3. The caller supplies attention, with or without a cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stepwiser_jax.model.architecture import (
    SAMPLING,
    TRAINING,
    Architecture,
    Weights,
    rope_frequencies,
    shardings,
)
from stepwiser_jax.model.heads import spread, spread_weights
from stepwiser_jax.runtime.mesh import BATCH

Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]
"""(scaled queries [B, T, KV, G, D], keys and values [B, T, KV, D], a layer's cache) -> (output, cache)."""

_FEW_ROWS = 128
"""XLA's CPU kernel repacks its right operand on every call. Up to this many rows, that had better be `x`."""


def cast(weights: Weights, dtype: str) -> Weights:
    """Rounds the weights to the precision of the matrix products. Norm scales stay as they are."""
    return {name: weight.astype(dtype) if weight.ndim > 1 else weight for name, weight in weights.items()}


def project(subscripts: str, x: Array, weight: Array) -> Array:
    # A float32 result keeps the residual stream exact, and a bfloat16 one is far slower on CPU.
    # Unless told otherwise, TPUs and GPUs round float32 operands.
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, x.astype(weight.dtype), weight, precision=precision, preferred_element_type=jnp.float32
    )


def linear(x: Array, weight: Array) -> Array:
    """[..., inputs] times [outputs..., inputs], as one plain matrix product: others transpose the weight."""
    rows, matrix = x.reshape(-1, x.shape[-1]), weight.reshape(-1, x.shape[-1])

    def rows_first() -> Array:
        return project("ri,oi->ro", rows, matrix)

    def weight_first() -> Array:
        if matrix.dtype == jnp.bfloat16:  # With `x` in columns, this kernel is several times slower.
            return jax.lax.optimization_barrier(project("oi,ri->or", matrix, rows.astype(matrix.dtype))).T
        columns = jax.lax.optimization_barrier(rows.astype(matrix.dtype).T)
        return jax.lax.optimization_barrier(project("oi,ir->or", matrix, columns)).T

    few = len(rows) <= _FEW_ROWS
    result = jax.lax.platform_dependent(cpu=weight_first, default=rows_first) if few else rows_first()
    return result.reshape(*x.shape[:-1], *weight.shape[:-1])


def rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, weights: Weights) -> None:
        self.arch = arch
        self.weights = nnx.Dict({name: nnx.Param(weight) for name, weight in weights.items()})

    def __call__(self, x: Array, turn: tuple[Array, Array], cache: Any, attend: Attend) -> tuple[Array, Any]:
        arch, w = self.arch, {name: weight[...] for name, weight in self.weights.items()}
        qkv = linear(rms_norm(x, w["attention_norm"], arch.norm_epsilon), w["qkv"])
        if arch.family == "qwen2":
            qkv += w["qkv_bias"]
        q, k, v = jnp.split(qkv, [arch.group, arch.group + 1], axis=3)
        if arch.family == "qwen3":
            q, k = (
                rms_norm(q, w["query_norm"], arch.norm_epsilon),
                rms_norm(k, w["key_norm"], arch.norm_epsilon),
            )
        q, k, v = rotate(q, *turn) * arch.head_size**-0.5, rotate(k, *turn)[..., 0, :], v[..., 0, :]
        dtype = w["qkv"].dtype
        attended, cache = attend(q.astype(dtype), k.astype(dtype), v.astype(dtype), cache)
        x += linear(attended.reshape(*x.shape[:2], -1), w["out"].reshape(arch.hidden, -1))
        normed = rms_norm(x, w["mlp_norm"], arch.norm_epsilon)
        return x + linear(jax.nn.silu(linear(normed, w["gate"])) * linear(normed, w["up"]), w["down"]), cache


class Decoder(nnx.Module):
    """Built around the weights inside a jitted function, so that they stay a plain dict outside it."""

    def __init__(self, arch: Architecture, weights: Weights, mesh: Mesh, dtype: str | None = None) -> None:
        """`dtype` is the precision of the matrix products, if not that of the weights."""
        weights, arch = spread_weights(weights, arch, mesh, TRAINING), spread(arch, mesh)
        self.arch, self.dtype = arch, dtype or weights["embedding"].dtype.name
        self.mesh, self.by_row = mesh, NamedSharding(mesh, PartitionSpec(BATCH))
        # The embedding and head are rounded only where used, so that their gradients add up in float32.
        self.embedding = nnx.Param(weights["embedding"])
        self.layers = nnx.List(
            Layer(arch, cast(_under(f"layer{index}_", weights), self.dtype)) for index in range(arch.layers)
        )
        self.final_norm = nnx.Param(weights["final_norm"])
        self.head = self.embedding if arch.tied else nnx.Param(weights["head"])

    def __call__(
        self,
        tokens: Array,
        positions: Array,
        attend: Attend,
        caches: list[Any] | None = None,
        remat: bool = False,
    ) -> tuple[Array, list[Any]]:
        """Hidden states [B, T, H] of `tokens` [B, T], and each layer's updated cache. `remat` takes no caches."""
        angles = positions[:, :, None, None, None] * rope_frequencies(self.arch)
        # In a loop of one turn, or XLA fuses the sines into every layer and computes them for every head.
        turn = jax.lax.while_loop(
            lambda turn: turn[0].max() > 1.5,
            lambda _: (jnp.cos(angles), jnp.sin(angles)),
            (jnp.full_like(angles, 2), angles),
        )

        @jax.jit  # Traced once for all layers.
        def apply(layer: Layer, x: Array, cache: Any) -> tuple[Array, Any]:
            return layer(jax.lax.with_sharding_constraint(x, self.by_row), turn, cache, attend)

        x, updated = self._embed(tokens), []
        if remat:
            x = self._scan(lambda layer, x: apply(layer, x, None)[0], x)
        else:
            for layer, cache in zip(self.layers, caches or [None] * self.arch.layers, strict=True):
                x, cache = apply(layer, x, cache)
                updated.append(cache)
        return rms_norm(x, self.final_norm[...], self.arch.norm_epsilon), updated

    def _embed(self, tokens: Array) -> Array:
        table = self.embedding[...]
        if table.dtype == jnp.bfloat16 and self.mesh.devices.flat[0].platform == "cpu":
            # Tied to the tokens, or XLA converts the whole table to float32 ahead of a decoding loop.
            table, tokens = jax.lax.optimization_barrier((table, tokens))
        return table[tokens].astype(jnp.float32)

    def _scan(self, apply: Callable[[Layer, Array], Array], x: Array) -> Array:
        """Keeps only each layer's input for the backward pass, split over all the devices.

        Unrolled, the TPU compiler recomputes many layers at once, and takes ten times as long to compile.
        """
        placed, whole = (
            _under("layer0_", shardings(self.arch, self.mesh, rules)) for rules in (TRAINING, SAMPLING)
        )
        by_token = NamedSharding(self.mesh, PartitionSpec(BATCH, "tensor"))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(x: Array, weights: Weights) -> tuple[Array, None]:
            # The weights are gathered, or the compiler may gather every replica's activations instead.
            gathered = jax.lax.with_sharding_constraint(
                jax.lax.with_sharding_constraint(weights, placed), whole
            )
            layer = Layer(self.arch, gathered)
            return jax.lax.with_sharding_constraint(apply(layer, x), by_token), None

        stacked = {name: jnp.stack([layer.weights[name][...] for layer in self.layers]) for name in placed}
        x = jax.lax.scan(step, jax.lax.with_sharding_constraint(x, by_token), stacked)[0]
        return jax.lax.with_sharding_constraint(x, self.by_row)

    def logits(self, hidden: Array) -> Array:
        logits = linear(hidden, self.head[...].astype(self.dtype))
        if self.arch.tokens < self.arch.vocabulary and not self.arch.classes:
            return jnp.where(jnp.arange(self.arch.vocabulary) < self.arch.tokens, logits, -jnp.inf)
        return logits


def _under(prefix: str, weights: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
