"""The persistent compilation cache."""

import os
from pathlib import Path

import jax


def keep_compiled_programs() -> None:
    """Lets a restarted run skip compiling. JAX's own settings, where given, come first."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "stepwiser" / "compiled"))
