"""Fetches Hugging Face models, and reads their config.json and tokenizer."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from jax.sharding import Mesh
from transformers import AutoConfig

from stepwiser_jax.model.architecture import Architecture, Yarn
from stepwiser_jax.model.model import Model
from stepwiser_jax.model.tokenizer import Tokenizer
from stepwiser_jax.model.weight_files import read_json, read_weights, with_stored_head
from stepwiser_jax.runtime.errors import Unavailable, UserError, is_passing
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.store.pins import download, pinned

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]
_DESCRIPTIONS = ["config.json", "stepwiser.json"]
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
    "truncate": True,
}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def split_revision(source: str) -> tuple[str, str | None]:
    """A Hub id may end in `@revision`."""
    name, _, revision = (source, "", "") if Path(source).expanduser().is_dir() else source.partition("@")
    return name, revision or None


def fetch(source: str, revision: str | None = None, weights: bool = True) -> Path:
    """The local folder of `source`, which is a folder or a Hub id."""
    if (folder := Path(source).expanduser()).is_dir():
        if revision:
            raise UserError(f"model.revision applies to Hub models, but {source} is a folder")
        return folder
    if source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise UserError(f"{source!r} is neither a folder nor a Hub id of the form owner/name")
    try:
        return download(source, "model", revision, _FILES if weights else _DESCRIPTIONS)
    except Exception as error:  # The client's errors share no base class, and change between its releases.
        reason = str(error).strip().partition("\n")[0]
        raise (Unavailable if is_passing(error) else UserError)(
            f"{source!r} is not a folder, and fetching it from the Hugging Face Hub failed: {reason}\n"
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from None


def content_hash(source: str, revision: str | None) -> str:
    """Identifies a model by its files, wherever they lie. A run reads them again only once they have been touched."""

    def files() -> list[Path]:
        folder = fetch(source, revision)
        return sorted({path for pattern in _FILES for path in folder.glob(pattern)})

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def stamped(known: str | None) -> str:
        local = Path(source).expanduser().is_dir()  # A Hub model's commit is pinned.
        stamp = fingerprint([(path.name, path.stat().st_ctime_ns) for path in files()] if local else None)
        if known and known.startswith(stamp):
            return known
        return f"{stamp} {fingerprint({path.name: digest(path) for path in files()})}"

    return pinned(f"digest of {source}@{revision or 'main'}", stamped).split()[1]


def load(folder: Path, mesh: Mesh, dtype: str = "float32") -> Model:
    arch, tokenizer = inspect(folder)
    arch = with_stored_head(folder, arch)
    return Model(arch, read_weights(folder, arch, mesh, dtype), tokenizer)


def inspect(folder: Path) -> tuple[Architecture, Tokenizer]:
    """Everything but the weights."""
    config = read_json(folder / "config.json")
    generation = folder / "generation_config.json"
    # Only the stop ids: a model's own top-k, top-p or repetition penalty would bias every rollout.
    stops = [
        file.get("eos_token_id") for file in (config, read_json(generation) if generation.exists() else {})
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
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "llama3", "yarn"):
        raise UserError(f"config.json sets rope_type to {kind!r}, which the decoder doesn't implement")
    if set(written.get("layer_types") or ()) - {"full_attention"}:
        raise UserError("config.json sets layer_types other than full_attention, which the decoder lacks")
    try:
        config = AutoConfig.for_model(**written)  # Fills in each family's defaults.
    except Exception as error:  # Its validators raise many kinds.
        raise UserError(f"config.json is not valid: {' '.join(str(error).split())}") from None
    if tokens and tokens > config.vocab_size:
        raise UserError(f"the tokenizer has {tokens} ids, but the model's vocab_size is {config.vocab_size}")
    yarn = _read_yarn(config.rope_parameters, config.max_position_embeddings) if kind == "yarn" else None
    stretched = int(yarn.factor * yarn.original_max_position_embeddings) if yarn else 0
    arch = Architecture(
        family=family,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        mlp=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocabulary=config.vocab_size,
        tokens=tokens or config.vocab_size,
        context=max(config.max_position_embeddings, stretched),
        tied=config.tie_word_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        rope_scaling=tuple(config.rope_parameters[key] for key in _LLAMA3_ROPE) if kind == "llama3" else None,
        yarn=yarn,
        window=config.sliding_window if family == "mistral" else None,
    )
    classifies = any(name.endswith("ForTokenClassification") for name in config.architectures or ())
    return arch.with_classes(config.num_labels) if classifies else arch


def _read_yarn(rope: dict[str, Any], context: int) -> Yarn:
    original = rope["original_max_position_embeddings"]
    factor = rope["factor"] or context / original

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    attention = rope.get("attention_factor") or (gain(above) / gain(below) if above and below else gain(1))
    return Yarn(factor, original, rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, attention)


def describe_architecture(arch: Architecture) -> dict[str, Any]:
    """For config.json, in the keys that both transformers 4 and 5 read."""
    scaling = arch.rope_scaling and {
        "rope_type": "llama3",
        **dict(zip(_LLAMA3_ROPE, arch.rope_scaling, strict=True)),
    }
    head = "ForTokenClassification" if arch.classes else "ForCausalLM"
    return {
        "architectures": [arch.family.capitalize() + head],
        "model_type": arch.family,
        "num_hidden_layers": arch.layers,
        "hidden_size": arch.hidden,
        "intermediate_size": arch.mlp,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_size,
        "vocab_size": arch.vocabulary,
        "max_position_embeddings": arch.context,
        "tie_word_embeddings": arch.tied,
        "rms_norm_eps": arch.norm_epsilon,
        "rope_theta": arch.rope_theta,
        "rope_scaling": {"rope_type": "yarn", **arch.yarn._asdict()} if arch.yarn else scaling,
        **({"sliding_window": arch.window} if arch.family == "mistral" else {}),
    }
