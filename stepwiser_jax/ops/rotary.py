"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
from jax import Array


def cos_sin(angles: Array) -> tuple[Array, Array]:
    # In a loop of one turn, or XLA fuses the sines into every layer and computes them for every head.
    return jax.lax.while_loop(
        lambda turn: turn[0].max() > 1.5,
        lambda _: (jnp.cos(angles), jnp.sin(angles)),
        (jnp.full_like(angles, 2), angles),
    )


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
