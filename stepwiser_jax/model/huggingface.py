"""Reads Hugging Face models: config.json, safetensors and the tokenizer."""

import hashlib
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from stepwiser_jax.model.architecture import TRAINING, Architecture, Weights, describe, shardings
from stepwiser_jax.model.model import Model
from stepwiser_jax.model.tokenizer import Tokenizer
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint

FAMILIES = ("llama", "qwen2", "qwen3")

_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]
# Settings that change the computation, with the only value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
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


def fetch(source: str, revision: str | None = None) -> Path:
    """The local folder of `source`, which is a folder or a Hub id."""
    if (folder := Path(source).expanduser()).is_dir():
        if revision:
            raise UserError(f"model.revision applies to Hub models, but {source} is a folder")
        return folder
    if source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise UserError(f"{source!r} is neither a folder nor a Hub id of the form owner/name")
    try:
        return Path(huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=_FILES))
    except Exception as error:  # The client's errors share no base class, and change between its releases.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{source!r} is not a folder, and fetching it from the Hugging Face Hub failed: {reason}\n"
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from None


def content_hash(folder: Path) -> str:
    """Identifies a model by its files, wherever they lie."""
    digests = {}
    for path in {path for pattern in _FILES for path in folder.glob(pattern)}:
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return fingerprint(digests)


def load(folder: Path, mesh: Mesh) -> Model:
    arch, tokenizer = inspect(folder)
    return Model(arch, read_weights(folder, arch, mesh), tokenizer)


def inspect(folder: Path) -> tuple[Architecture, Tokenizer]:
    """Everything but the weights."""
    config = _read_json(folder / "config.json")
    generation = folder / "generation_config.json"
    # Only the stop ids: a model's own top-k, top-p or repetition penalty would bias every rollout.
    stops = [
        file.get("eos_token_id") for file in (config, _read_json(generation) if generation.exists() else {})
    ]
    read_architecture(config)  # An unsupported model is better named as such than as a bad tokenizer.
    stop_ids = [int(token) for ids in stops if ids is not None for token in np.ravel(ids)]
    tokenizer = Tokenizer.load(epath.Path(folder), stop_ids)
    return read_architecture(config, len(tokenizer)), tokenizer


def read_architecture(written: dict[str, Any], tokens: int | None = None) -> Architecture:
    """From the contents of config.json, as transformers 4 or 5 writes it."""
    if (family := written.get("model_type")) not in FAMILIES:
        raise UserError(
            f"model_type {family!r} is not supported; the decoder implements {', '.join(FAMILIES)}"
        )
    rope = written.get("rope_scaling") or written.get("rope_parameters") or {}
    for key, value in _FIXED.items():
        if (found := (written | rope).get(key, value)) not in (value, None):
            raise UserError(f"config.json sets {key} to {found!r}, which the decoder doesn't implement")
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3"):
        raise UserError(f"config.json sets rope_type to {kind!r}, which the decoder doesn't implement")
    if set(written.get("layer_types") or ()) - {"full_attention"}:
        raise UserError("config.json sets layer_types other than full_attention, which the decoder lacks")
    try:
        config = AutoConfig.for_model(**written)  # Fills in each family's defaults.
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"config.json is not valid: {' '.join(str(error).split())}") from None
    if tokens and tokens > config.vocab_size:
        raise UserError(f"the tokenizer has {tokens} ids, but the model's vocab_size is {config.vocab_size}")
    return Architecture(
        family=family,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        mlp=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocabulary=config.vocab_size,
        tokens=tokens or config.vocab_size,
        context=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        rope_scaling=tuple(config.rope_parameters[key] for key in _LLAMA3_ROPE) if kind == "llama3" else None,
    )


def read_weights(folder: Path, arch: Architecture, mesh: Mesh) -> Weights:
    """Reads one weight at a time and shards it, so the host never holds the whole model."""
    placed, weights = shardings(arch, mesh, TRAINING), {}
    sources = {name: _sources(name) for name in describe(arch)}
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(path, "numpy")) for path in _weight_files(folder)]
        except (OSError, SafetensorError) as error:
            raise UserError(f"a weight file in {folder} is missing or damaged ({error})") from None
        holder = {tensor: file for file in files for tensor in file.keys()}  # noqa: SIM118 (not a dict)
        needed = {tensor for tensors in sources.values() for tensor in tensors}
        unused = {tensor for tensor in holder.keys() - needed if not tensor.endswith("rotary_emb.inv_freq")}
        if arch.tied and {"lm_head.weight", _OTHER_SOURCES["embedding"]} <= holder.keys():
            head, embedding = (
                holder[_OTHER_SOURCES[n]].get_tensor(_OTHER_SOURCES[n]) for n in ("head", "embedding")
            )
            unused -= {"lm_head.weight"} if np.array_equal(head, embedding) else set()
        if odd := sorted(needed - holder.keys() or unused):
            fault = "lack" if odd[0] in needed else "hold the unexpected"
            raise UserError(
                f"the weights in {folder} don't fit its config.json: they {fault} tensor {odd[0]}"
            )
        for name, weight in describe(arch).items():
            tensors = [holder[tensor].get_tensor(tensor).astype(np.float32) for tensor in sources[name]]
            try:
                weights[name] = jax.device_put(
                    _arrange(name, tensors, arch).reshape(weight.shape), placed[name]
                )
            except ValueError:
                raise UserError(
                    f"{sources[name][0]} in {folder} has a shape that config.json rules out"
                ) from None
    return weights


def _sources(name: str) -> list[str]:
    if name in _OTHER_SOURCES:
        return [_OTHER_SOURCES[name]]
    index, _, part = name.removeprefix("layer").partition("_")
    return [f"model.layers.{index}.{tensor}" for tensor in _LAYER_SOURCES[part]]


def _arrange(name: str, tensors: list[np.ndarray], arch: Architecture) -> np.ndarray:
    """Fuses tensors into the element order of `describe`."""
    if "qkv" in name:
        return np.concatenate([tensor.reshape(arch.kv_heads, -1) for tensor in tensors], axis=1)
    return tensors[0]


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(_read_json(index)["weight_map"].values()))]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path.parent} is not a Hugging Face model: can't read {path.name} ({error})"
        ) from None
