"""Accelerators' published figures."""

import functools
import re
import timeit
from typing import NamedTuple

import jax


class Chip(NamedTuple):
    memory: float
    """GiB that programs can use: the HBM, less what the runtime keeps."""
    bandwidth: float
    """GB a second."""
    teraflops: float
    """In bfloat16."""


CHIPS = {
    "TPU v4": Chip(30.75, 1230, 275),
    "TPU v5 lite": Chip(15.75, 820, 197),
    "TPU v5": Chip(95.74, 2460, 459),
    "TPU v6 lite": Chip(31.24, 1640, 920),
}
"""By JAX's `device_kind`."""

_GPU_TERAFLOPS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989}
"""Dense, in bfloat16, by a part of `device_kind`. The first that matches counts."""


@functools.cache
def peak_flops() -> float:
    """Of one host. Where none is published, such as for a CPU, it is that of the best of a few matrix products."""
    device, count = jax.local_devices()[0], jax.local_device_count()
    if chip := CHIPS.get(device.device_kind):
        return count * chip.teraflops * 1e12
    for name, teraflops in _GPU_TERAFLOPS.items():
        if re.search(rf"\b{name}\b", device.device_kind):
            return count * teraflops * 1e12
    size, dtype, count = (1024, "float32", 1) if device.platform == "cpu" else (8192, "bfloat16", count)
    x = jax.numpy.ones((size, size), dtype, device=device)
    return count * 2 * size**3 / min(timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=5))
