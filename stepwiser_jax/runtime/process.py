"""Process-wide settings. The command line makes them; importing the package does not."""

import ctypes
import os
import platform
from pathlib import Path

import fsspec.config
import jax

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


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


def _keep_freed_memory() -> None:
    """On CPU, XLA frees its buffers after each step. glibc would unmap them, and fault every page in again."""
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
