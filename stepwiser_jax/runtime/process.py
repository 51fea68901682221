"""Process-wide settings. The command line makes them; importing the package does not."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Any

import fsspec.config
import jax

from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.progress import warn_once

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_EXACT = "--xla_gpu_exclude_nondeterministic_ops"


def start_host() -> None:
    """For a run, which must resume exactly and may have other hosts. Call it before anything else uses JAX."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if _EXACT not in flags and flags[:1] in ("", "-"):  # Anything else names a file of flags.
        os.environ["XLA_FLAGS"] = f"{flags} {_EXACT}=true".strip()
    hosts.connect()
    tune_process()
    # The hosts of a GPU mesh share keys, and so the first one's entries.
    if jax.default_backend() == "tpu" and hosts.count() > 1:
        _keep_this_hosts_programs()


def tune_process() -> None:
    """Starts JAX's backend, so any other hosts must have connected."""
    _keep_compiled_programs()
    _keep_freed_memory()
    # gcsfs would keep a bucket's listings for ever, and miss what other hosts and Orbax write there.
    fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False


def _keep_compiled_programs() -> None:
    """Lets a restarted run skip compiling. JAX's own settings, where given, come first."""
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        # A CPU program that is read back starts its collectives in another order, and the hosts deadlock.
        jax.config.update("jax_enable_compilation_cache", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "stepwiser" / "compiled"))


def _keep_this_hosts_programs() -> None:
    """JAX lets only worker 0 write its cache, but each host samples with programs for its own chips."""
    from jax._src import compilation_cache, compiler  # That rule has no setting.

    def write(key: str, seconds: float, name: str, backend: Any, program: Any, *_: Any, **__: Any) -> None:
        try:
            if seconds >= jax.config.values["jax_persistent_cache_min_compile_time_secs"]:
                compilation_cache.put_executable_and_time(key, name, program, backend, int(seconds))
        except Exception as error:  # It only costs time at the next start.
            warn_once(f"a compiled program was not cached ({type(error).__name__})")

    shared = jax.config.values["jax_compilation_cache_dir"]
    if shared:  # A folder each, since a bucket refuses many writes to one name.
        jax.config.update("jax_compilation_cache_dir", f"{shared.rstrip('/')}/host-{hosts.index()}")
        compiler._cache_write = write  # type: ignore[assignment]


def _keep_freed_memory() -> None:
    """On CPU, XLA frees its buffers after each step. glibc would unmap them, and fault every page in again."""
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
