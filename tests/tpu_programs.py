"""Run by test_tpu.py: compiles the real programs for a TPU that isn't there, and prints what is in them."""

import json
import re
import sys

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import NamedSharding, PartitionSpec

from stepwiser_jax.model.architecture import SAMPLING, TRAINING, Architecture, describe, shardings
from stepwiser_jax.model.decoder import Decoder, cast
from stepwiser_jax.model.kernels import native_kernel
from stepwiser_jax.runtime.mesh import BATCH, MeshConfig, make_mesh, replicas
from stepwiser_jax.sampling import batches, steps
from stepwiser_jax.sampling.draw import Rule
from stepwiser_jax.training.losses import Loss, target_logprobs
from stepwiser_jax.training.packing import empty_row, stack

# Qwen2.5-7B's heads in narrow layers, which compile quickly. Two, since a prefill skips the last one's attention.
ARCH = Architecture("qwen2", 2, 256, 256, 28, 4, 128, 256, 256, 32768, False)
mesh = make_mesh(MeshConfig(tensor=2), topologies.get_topology_desc(sys.argv[1], "tpu").devices)
kernel = native_kernel(mesh.devices.flat[0].platform, ARCH.head_size, "bfloat16")


def placed(shape, dtype, *axes):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))


def by_row(batch):
    return jax.tree.map(lambda x: placed((replicas(mesh) * len(x), *x.shape[1:]), x.dtype, BATCH), batch)


def weights(rules, dtype):
    shapes = {
        name: jax.ShapeDtypeStruct(weight.shape, jnp.float32) for name, weight in describe(ARCH).items()
    }
    shapes = jax.eval_shape(lambda weights: cast(weights, dtype), shapes)
    return jax.tree.map(
        lambda x, at: placed(x.shape, x.dtype, *at.spec), shapes, shardings(ARCH, mesh, rules)
    )


def loss(weights, batch):
    return target_logprobs(Decoder(ARCH, weights, mesh, "bfloat16"), batch, Loss(), True, kernel).sum()


pool = placed((4, replicas(mesh) * 4096, 16, 128), jnp.bfloat16, "tensor", BATCH)
state, number, whole = (
    (weights(SAMPLING, "bfloat16"), [(pool, pool)] * 2),
    placed((), jnp.float32),
    placed((), jnp.int32),
)
rule = Rule(number, whole, number, *[placed((256,), bool)] * 2)
programs = {
    "prefill": steps.prefill.lower(
        ARCH, mesh, kernel, *state, by_row(batches.prefill_batch([], 4, 16, 2048))
    ),
    "decode": steps.decode.lower(
        ARCH, mesh, kernel, 16, *state, by_row(batches.decode_batch([], 16, 16, 2048)), rule, whole
    ),
    "gradient": jax.jit(jax.grad(loss)).lower(
        weights(TRAINING, "float32"), by_row(next(stack([empty_row(200)], 1)))
    ),
}
found = {}
for name, lowered in programs.items():
    compiled = lowered.compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    found[name] = {
        "kernels": sorted(set(re.findall(r"%(paged_tile_attention|splash_mha_[a-z]+)\S* = ", text))),
        "in_place_bytes": memory.alias_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
    }
print(json.dumps(found))
