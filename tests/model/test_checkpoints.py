import pytest

from tests.processes import finish, start_hosts

SAVING = """
import resource, sys, types
import jax, numpy as np
from etils import epath
from stepwiser_jax.model.architecture import Architecture
from stepwiser_jax.model.checkpoints import Checkpoints
from stepwiser_jax.runtime import hosts

hosts.connect()
arch = Architecture("llama", 1, 8, 8, 1, 1, 8, 8, 8, 8, True)
checkpoints = Checkpoints(epath.Path(sys.argv[1]), arch, types.SimpleNamespace(save=id, stop_ids=[]))
values = np.random.default_rng(0).random(2**18, np.float32)
split = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
weights = {"w": jax.make_array_from_callback(values.shape, split, values.__getitem__)}
checkpoints.save(1, {}, weights=weights)
checkpoints.wait()
if hosts.index() == int(sys.argv[2]):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
checkpoints.save(2, {}, weights=weights)
checkpoints.close()
"""


@pytest.mark.parametrize("host", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_checkpoint_that_fails_on_one_host_ends_all_and_keeps_the_last(tmp_path, host):
    """Orbax alone would wait for 20 minutes, which is longer than `finish` does."""
    statuses, outputs = finish(start_hosts([tmp_path, host], devices=1, program=("-c", SAVING)), timeout=200)
    assert statuses == [2, 2], outputs
    assert all(f"can't write {tmp_path}" in output for output in outputs)
    assert [path.name for path in (tmp_path / "steps").iterdir() if path.name.isdecimal()] == ["1"]
