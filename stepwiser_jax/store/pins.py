"""What a run resolved at its first start, such as the commit behind a Hub name, so that restarts keep to it."""

import functools
import json
import platform
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
from etils import epath

from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import read_record, write_record

_PACKAGES = "jax jaxlib libtpu flax optax grain numpy tokenizers transformers math-verify sympy"
"""Those that results depend on."""

_current: ContextVar[dict[str, str] | None] = ContextVar("pins", default=None)


@contextmanager
def pinning(run_dir: epath.Path) -> Iterator[Callable[[], None]]:
    """Within it, names resolve as they first did for this run. Yields a function that stores the new pins."""
    path = run_dir / "pins.json"
    stored = read_record(path) if path.exists() else {"sources": {}, "software": []}

    def save() -> None:
        now, used = _software(), stored["software"]
        if used and now != used[0]:
            changed = ", ".join(name for name in sorted(now | used[0]) if now.get(name) != used[0].get(name))
            log.warning(f"changed since this run's first start: {changed}. Its versions are in {path}")
        if now not in used[-1:]:
            used.append(now)
        write_record(path, stored)

    token = _current.set(stored["sources"])
    try:
        yield save
    finally:
        _current.reset(token)


def pinned(key: str, resolve: Callable[[str | None], str]) -> str:
    """`resolve` gets the value that is pinned under `key`, if any, and returns the value to pin."""
    pins = _current.get()
    if pins is None:
        return resolve(None)
    pins[key] = resolve(pins.get(key))
    return pins[key]


def pinned_under(prefix: str) -> list[str]:
    return [value for key, value in (_current.get() or {}).items() if key.startswith(prefix)]


def download(repository: str, kind: str, revision: str | None, patterns: list[str] | None) -> Path:
    """The local folder of a Hub `model` or `dataset`. The client's errors share no base class."""
    folders = []

    def fetch(commit: str | None) -> str:
        folder = huggingface_hub.snapshot_download(
            repository,
            repo_type=kind,
            revision=commit or revision,
            allow_patterns=patterns,
        )
        folders.append(Path(folder))
        return folders[0].name

    pinned(f"{kind} {repository}@{revision or 'main'}", fetch)
    return folders[0]


def environment() -> dict[str, Any]:
    """What this start runs on."""
    devices = Counter(device.device_kind for device in jax.devices())
    software = {"stepwiser-jax": metadata.version("stepwiser-jax"), **_software()}
    return {"commit": _commit(), "software": software, "devices": dict(devices), "hosts": jax.process_count()}


@functools.cache
def _commit() -> str | None:
    """Of the checkout, with `-dirty` if it has changes; or the one that pip installed from a git URL."""
    if ((root := Path(__file__).parents[2]) / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = [
                "git",
                "-C",
                str(root),
                "describe",
                "--always",
                "--dirty",
                "--abbrev=40",
                "--exclude=*",
            ]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    origin = json.loads(metadata.distribution("stepwiser-jax").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


@functools.cache
def _software() -> dict[str, str]:
    package = Path(__file__).parents[1]
    found = {
        "code": fingerprint(
            {str(p.relative_to(package)): p.read_text("utf-8") for p in package.rglob("*.py")}
        ),
        "python": platform.python_version(),
    }
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
