"""Products with a weight, and look-ups in one."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from stepwiser_jax.ops.kernels import platform_of

_FEW_ROWS = 128
"""XLA's CPU kernel repacks its right operand on every call. Up to this many rows, that had better be `x`."""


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


def embed(table: Array, tokens: Array, mesh: Mesh) -> Array:
    if table.dtype == jnp.bfloat16 and platform_of(mesh) == "cpu":
        # Tied to the tokens, or XLA converts the whole table to float32 ahead of a decoding loop.
        table, tokens = jax.lax.optimization_barrier((table, tokens))
    return table[tokens].astype(jnp.float32)
