import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

LIBTPU = Path(sys.prefix, "tpu/libtpu/libtpu.so")
# Without these, libtpu asks the cloud's metadata server what it is running on.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
}


@pytest.mark.skipif(not LIBTPU.exists(), reason="`make test` installs the TPU compiler, on x86 Linux")
def test_the_tpu_compiler_takes_the_kernels_and_updates_the_cache_in_place():
    done = subprocess.run(
        [sys.executable, "-m", "tests.tpu_programs", "v5e:2x2"],
        cwd=Path(__file__).parents[1],
        env=os.environ | OFFLINE | {"JAX_PLATFORMS": "cpu", "TPU_LIBRARY_PATH": str(LIBTPU)},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    programs = json.loads(done.stdout.splitlines()[-1])
    assert programs["gradient"]["kernels"] == ["splash_mha_dkv", "splash_mha_dq", "splash_mha_fwd"]
    keys_bytes = 2 * 4096 * 16 * 128 * 2
    for name in ("prefill", "decode"):
        assert programs[name]["in_place_bytes"] >= 4 * keys_bytes
        assert programs[name]["temporary_bytes"] < keys_bytes
        assert programs[name]["kernels"] == ["paged_tile_attention"]
