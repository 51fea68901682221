"""Hugging Face's weight files, to and from our names and shapes."""

import functools
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open

from stepwiser_jax.model.architecture import (
    TRAINING,
    Architecture,
    Scorer,
    Weight,
    Weights,
    abstract_weights,
    describe,
)
from stepwiser_jax.runtime.errors import UserError

# Our name for a layer's weight, and the tensors that it is made of.
_LAYER_SOURCES = {
    "attention_norm": ["input_layernorm.weight"],
    "qkv": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "qkv_bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
    "query_norm": ["self_attn.q_norm.weight"],
    "key_norm": ["self_attn.k_norm.weight"],
    "out": ["self_attn.o_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "gate": ["mlp.gate_proj.weight"],
    "up": ["mlp.up_proj.weight"],
    "down": ["mlp.down_proj.weight"],
}
_OTHER_SOURCES = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
CONVERSION = (
    'python -c "import glob, torch, safetensors.torch as s; s.save_file({name: tensor.contiguous().clone() '
    "for file in glob.glob('pytorch_model*.bin') "
    "for name, tensor in torch.load(file, 'cpu', weights_only=True).items()}, 'model.safetensors')\""
)
"""It loads no model class, which would drop a head that it doesn't know."""
_BIAS = "score.bias"
"""transformers gives a classifier one. Ours has none, which is one of zeros."""
_SCORER_SOURCES: dict[Scorer, dict[str, str]] = {
    "linear": {"head": "score.weight"},
    "biased": {"head": "score.weight", "head_bias": _BIAS},
    "mlp": {
        "head": "score.2.weight",
        "head_bias": "score.2.bias",
        "head_inner": "score.0.weight",
        "head_inner_bias": "score.0.bias",
    },
    "value": {"head": "v_head.summary.weight", "head_bias": "v_head.summary.bias"},
}


def with_stored_head(folder: Path, arch: Architecture) -> Architecture:
    """A reward model's config.json names a class of the repository's own, so only the tensors tell its head."""
    with _tensors(folder) as holder:
        for scorer in "mlp", "value":
            if (head := _SCORER_SOURCES[scorer]["head"]) in holder:
                return arch.with_classes(holder[head].get_slice(head).get_shape()[0], scorer)
        biased = arch.classes and _BIAS in holder and holder[_BIAS].get_tensor(_BIAS).any()
        return arch.with_classes(arch.classes, "biased") if biased else arch


def read_weights(folder: Path, arch: Architecture, mesh: Mesh, dtype: str) -> Weights:
    """Reads one weight at a time, and of each only the parts that this host's devices hold."""
    wanted = abstract_weights(arch, mesh, TRAINING, dtype)
    weights: Weights = {}
    sources = {name: _sources(name, arch) for name in describe(arch)}
    with _tensors(folder) as holder:
        needed = {tensor for tensors in sources.values() for tensor in tensors}
        unused = {tensor for tensor in holder.keys() - needed if not tensor.endswith("rotary_emb.inv_freq")}
        if arch.tied and {"lm_head.weight", _OTHER_SOURCES["embedding"]} <= holder.keys():
            head, embedding = (
                holder[_OTHER_SOURCES[n]].get_tensor(_OTHER_SOURCES[n]) for n in ("head", "embedding")
            )
            unused -= {"lm_head.weight"} if np.array_equal(head, embedding) else set()
        if arch.classes:  # Some reward models keep the language model's head, and never use it.
            unused.discard(_OTHER_SOURCES["head"])
        if _BIAS in unused and not holder[_BIAS].get_tensor(_BIAS).any():
            unused.remove(_BIAS)
        if odd := sorted(needed - holder.keys() or unused):
            fault = "lack" if odd[0] in needed else "hold the unexpected"
            raise UserError(
                f"the weights in {folder} don't fit its config.json: they {fault} tensor {odd[0]}"
            )
        for name, weight in describe(arch).items():
            tensors = [holder[tensor].get_slice(tensor) for tensor in sources[name]]
            if [tuple(tensor.get_shape()) for tensor in tensors] != _stored_shapes(name, weight):
                raise UserError(f"{sources[name][0]} in {folder} has a shape that config.json rules out")
            read = functools.partial(_read_part, tensors, weight, wanted[name].dtype)
            weights[name] = jax.make_array_from_callback(weight.shape, wanted[name].sharding, read)
    return weights


def stored_tensors(arch: Architecture, weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Under Hugging Face's names and shapes, one at a time."""
    for name, weight in describe(arch).items():
        whole = np.asarray(weights[name])
        parts = np.split(whole, [arch.group, arch.group + 1], axis=1) if "qkv" in name else [whole]
        for tensor, part, shape in zip(
            _sources(name, arch), parts, _stored_shapes(name, weight), strict=True
        ):
            yield tensor, np.ascontiguousarray(part.reshape(shape))
    if arch.classes and arch.scorer == "linear":
        yield _BIAS, np.zeros(arch.classes, np.float32)


def _sources(name: str, arch: Architecture) -> list[str]:
    if name.startswith("head") and arch.classes:
        return [_SCORER_SOURCES[arch.scorer][name]]
    if name in _OTHER_SOURCES:
        return [_OTHER_SOURCES[name]]
    index, _, part = name.removeprefix("layer").partition("_")
    return [f"model.layers.{index}.{tensor}" for tensor in _LAYER_SOURCES[part]]


def _stored_shapes(name: str, weight: Weight) -> list[tuple[int, ...]]:
    """Hugging Face keeps queries, keys and values apart, and a matrix's heads in one axis."""
    if "qkv" in name:
        kv_heads, parts, head_size, *rest = weight.shape
        return [(kv_heads * heads * head_size, *rest) for heads in (parts - 2, 1, 1)]
    return [(weight.shape[0], math.prod(weight.shape[1:])) if name.endswith("_out") else weight.shape]


def _read_part(tensors: list[Any], weight: Weight, dtype: np.dtype, index: tuple[slice, ...]) -> np.ndarray:
    """`weight[index]`. Heads are read whole, and cut afterwards."""
    wanted = {axis: range(size)[at] for (axis, size), at in zip(weight.axes.items(), index, strict=True)}
    cut = [axis for axis in wanted if axis not in ("qkv", "group", "head_size")]
    parts = []
    for tensor in tensors:
        scales = [size // weight.axes[axis] for axis, size in zip(cut, tensor.get_shape(), strict=False)]
        at = (slice(wanted[a].start * n, wanted[a].stop * n) for a, n in zip(cut, scales, strict=True))
        parts.append(tensor[tuple(at) or slice(None)].astype(dtype))
    if len(parts) > 1:
        parts = [np.concatenate([part.reshape(len(wanted["kv_heads"]), -1) for part in parts], axis=1)]
    whole_heads = parts[0].reshape(
        [len(wanted[axis]) if axis in cut else n for axis, n in weight.axes.items()]
    )
    return whole_heads[
        tuple(slice(None) if axis in cut else at for axis, at in zip(wanted, index, strict=True))
    ]


@contextmanager
def _tensors(folder: Path) -> Iterator[dict[str, Any]]:
    """The open file that holds each tensor."""
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(path, "numpy")) for path in _weight_files(folder)]
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"a weight file in {folder} is missing or damaged ({error}); download the model again"
            ) from None
        yield {tensor: file for file in files for tensor in file.keys()}  # noqa: SIM118 (not a dict)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not index.exists():
        raise UserError(
            f"{folder} has no model.safetensors, and pickled weights are never loaded, as they can run code. "
            "Download the model to a folder (`hf download OWNER/NAME --local-dir FOLDER`), and there, with "
            f"PyTorch 2.6 or later, run:\n{CONVERSION}"
        )
    if not isinstance(places := read_json(index).get("weight_map"), dict):
        raise UserError(f"{index} has no weight_map; download the model again")
    return [folder / name for name in sorted(set(map(str, places.values())))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path.parent} is not a Hugging Face model: can't read {path.name} ({error})"
        ) from None
