"""From logits to tokens."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Rule(NamedTuple):
    """`Sampling` as arrays, so that it is traced."""

    temperature: Array
    top_k: Array
    """0 for no limit."""
    top_p: Array
    allowed: Array
    """[V] booleans."""
    stops: Array
    """[V] booleans: ids that end a rollout."""


def draw(logits: Array, uniforms: Array, rule: Rule) -> tuple[Array, Array]:
    """A token for each row of `logits` [N, V] and its log-probability, from `uniforms` [N, 2] in [0, 1)."""
    greedy = rule.temperature == 0
    logits = jnp.where(rule.allowed, logits / jnp.where(greedy, 1, rule.temperature), -jnp.inf)
    peak = logits.max(axis=-1, keepdims=True)
    weights = jnp.exp(logits - peak)

    def sample() -> Array:
        return _inverse_cdf(weights, uniforms)

    def sample_truncated() -> Array:
        kept = _keep_heaviest(weights, jnp.ones_like(weights), jnp.where(rule.top_k > 0, rule.top_k, jnp.inf))
        return _inverse_cdf(_keep_heaviest(kept, kept, rule.top_p * kept.sum(axis=-1)), uniforms)

    truncated = (rule.top_k > 0) | (rule.top_p < 1)
    tokens = jax.lax.switch(
        jnp.where(greedy, 2, truncated), [sample, sample_truncated, lambda: logits.argmax(-1)]
    )
    chosen = jnp.take_along_axis(logits - peak, tokens[:, None], axis=-1)[:, 0]
    # Summing the others apart keeps 1 - p exact when p is nearly 1, as a sure verdict's is.
    others = jnp.where(jnp.arange(logits.shape[-1]) == tokens[:, None], 0, weights).sum(axis=-1)
    return tokens, chosen - jnp.log1p(others + jnp.expm1(chosen))


def _keep_heaviest(weights: Array, worth: Array, wanted: Array) -> Array:
    """Zeroes all but the fewest of the heaviest `weights` whose `worth` adds up to `wanted`. Ties stay.

    Floats in [0, 1] are ordered as their bits are, so the threshold is found bit by bit, with no sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def try_bit(index: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - index))
        return jnp.where(
            jnp.where(bits >= higher[:, None], worth, 0).sum(axis=-1) >= wanted, higher, threshold
        )

    threshold = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= threshold[:, None], weights, 0)


def _inverse_cdf(weights: Array, uniforms: Array) -> Array:
    """Draws a block of the vocabulary, then a token in it: two short running sums in place of a long one."""
    rows, size = weights.shape
    width = 2 ** math.ceil(math.log2(size) / 2)
    blocks = jnp.pad(weights, ((0, 0), (0, -size % width))).reshape(rows, -1, width)
    block = _pick(blocks.sum(axis=-1), uniforms[:, 0])
    return block * width + _pick(
        jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0], uniforms[:, 1]
    )


def _pick(weights: Array, uniform: Array) -> Array:
    # Rounding in the running sum must never select an entry of weight 0.
    running = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), -1)
    total = running.max(axis=-1, keepdims=True)
    return jnp.argmax((running > uniform[:, None] * total) | (running == total), axis=-1)
