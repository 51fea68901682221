import os
import subprocess
import sys

import pytest

from stepwiser_jax.runtime import process

FLAG = "--xla_gpu_exclude_nondeterministic_ops"
THIRD_HOST = """
import jax
from jax._src import distributed
from stepwiser_jax.runtime import hosts, process

def connect():
    jax.devices()
    distributed.global_state.process_id, hosts._index, hosts._count = 2, 2, 4

hosts.connect, jax.default_backend = connect, lambda: "tpu"
process.start_host()
jax.monitoring.register_event_listener(lambda event, **_: print(event))
for _ in range(2):
    jax.clear_caches()
    assert jax.jit(lambda x: x + 1)(1) == 2
"""


@pytest.mark.parametrize(
    ("given", "used"),
    [("", f"{FLAG}=true"), ("--other", f"--other {FLAG}=true"), (f"{FLAG}=false",) * 2, ("/flags.txt",) * 2],
)
def test_a_run_asks_for_exact_gpu_programs_before_jax_starts(monkeypatch, given, used):
    seen = []
    monkeypatch.setenv("XLA_FLAGS", given)
    monkeypatch.setattr(process.hosts, "connect", lambda: seen.append(os.environ.pop("XLA_FLAGS")))
    monkeypatch.setattr(process, "tune_process", lambda: None)
    process.start_host()
    assert seen == [used]


def test_a_later_host_of_a_pod_reads_back_what_it_compiled(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    printed = subprocess.check_output([sys.executable, "-c", THIRD_HOST], env=os.environ | cache, text=True)
    assert "/jax/compilation_cache/cache_hits" in printed
    assert {path.parent.name for path in tmp_path.rglob("*-cache")} == {"host-2"}
