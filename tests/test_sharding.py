import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.training.checkpoints import load_model
from tests.eight_devices import work


def test_eight_devices_give_what_one_does(mesh, tmp_path):
    command = [sys.executable, "-m", "tests.eight_devices", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1], timeout=500)
    sharded, alone = np.load(tmp_path / "results.npz"), work(mesh)
    ways = {name: sharded[f"ways {name}"] for name in ("weights", "optimiser", "batch", "cache")}
    assert ways == {"weights": 4, "optimiser": 4, "batch": 4, "cache": 8}
    for name, expected in alone.items():
        if not name.startswith("ways"):
            np.testing.assert_allclose(sharded[name], expected, atol=1e-5, rtol=0, err_msg=name)
    for name, weight in load_model(epath.Path(tmp_path / "checkpoint"), mesh).weights.items():
        np.testing.assert_array_equal(weight, sharded[f"weight {name}"])


def test_a_mesh_that_does_not_match_the_devices_is_refused():
    with pytest.raises(UserError, match="1 device"):
        make_mesh(MeshConfig(tensor=2))
