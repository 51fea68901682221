"""Tiny models, and the plain forward pass that faster paths are compared with."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from stepwiser_jax.model import scratch
from stepwiser_jax.model.decoder import Decoder

TEXTS = ["3+4=0 same", "the cat sat on the mat", "a chunk of text, then <chunk>another</chunk>\n"] * 5


def tiny_model(mesh, seed=0):
    """Grouped heads, and more embedding rows than the tokenizer has ids."""
    config = scratch.ScratchConfig(
        layers=2, hidden=32, mlp=48, heads=4, kv_heads=2, vocabulary=400, context=128
    )
    model = scratch.create(config, TEXTS, mesh, seed)
    assert model.arch.tokens < model.arch.vocabulary
    return model


def copy_of(model):
    return dataclasses.replace(model, weights=jax.tree.map(jnp.copy, model.weights))


def library_attention(q, k, v, cache):
    heads = q.reshape(*q.shape[:2], -1, q.shape[-1])
    return jax.nn.dot_product_attention(heads, k, v, scale=1.0, is_causal=True).reshape(q.shape), None


@functools.partial(jax.jit, static_argnums=(0, 1))
def plain_logits(arch, mesh, weights, tokens):
    """No cache, no packing, and JAX's own attention."""
    decoder = Decoder(arch, weights, mesh)
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return decoder.logits(decoder(tokens, positions, library_attention)[0])


def plain_logprobs(model, mesh, prompt, response, temperature=1.0):
    """[len(response), V]: the distribution that each token of the response follows."""
    tokens = np.zeros((1, model.arch.context), np.int32)
    tokens[0, : len(prompt) + len(response)] = [*prompt, *response]
    logits = np.asarray(plain_logits(model.arch, mesh, model.weights, tokens))[0]
    return np.asarray(jax.nn.log_softmax(logits / temperature))[len(prompt) - 1 :][: len(response)]


def torch_model(family, folder, **changes):
    """Saves a random transformers model whose weights, norms and biases are large enough to matter."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 400}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=1.0 if "norm" in name else 0.0, std=0.25)
    model.save_pretrained(folder, max_shard_size="60KB")
    return model
