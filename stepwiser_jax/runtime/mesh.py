"""The data x fsdp x tensor mesh that everything is sharded on."""

import math

import jax
from jax.sharding import AxisType, Mesh, PartitionSpec
from pydantic import PositiveInt

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.settings import Settings

BATCH = ("data", "fsdp")
"""The axes that split the rows of a batch."""
HEADS = PartitionSpec(BATCH, None, "tensor")
"""Of queries, keys and values: [rows, tokens, KV heads, ...]."""


class MeshConfig(Settings):
    data: PositiveInt = 1
    """Copies of the weights in training."""
    fsdp: PositiveInt | None = None
    """Ways to split weights and optimiser state in training; null takes all remaining devices."""
    tensor: PositiveInt = 1
    """Ways to split heads, MLP and vocabulary, in training and sampling."""


def make_mesh(config: MeshConfig, devices: list[jax.Device] | None = None) -> Mesh:
    devices = devices or jax.devices()
    shape = (config.data, config.fsdp or max(1, len(devices) // (config.data * config.tensor)), config.tensor)
    if math.prod(shape) != len(devices):
        raise UserError(
            "mesh: data x fsdp x tensor is {} x {} x {}, which doesn't match the {} device(s) here".format(
                *shape, len(devices)
            )
        )
    return jax.make_mesh(shape, (*BATCH, "tensor"), (AxisType.Auto,) * 3, devices=devices)


def replicas(mesh: Mesh) -> int:
    """The number of parts that a batch is split into."""
    return math.prod(mesh.shape[axis] for axis in BATCH)
