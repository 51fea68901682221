"""Loads a user's own subclass of `Task`."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.tasks.task import Problem, Split, Task


def load_class(source: str) -> tuple[type[Task], str]:
    """The class at `file.py:Name` or `module:Name`, and a hash of its name and file."""
    place, _, name = source.rpartition(":")
    if not place:
        raise UserError(
            f"task.custom must look like tasks.py:MyTask or package.module:MyTask, not {source!r}"
        )
    try:
        module = (
            _from_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)
        )
    except (OSError, ImportError, SyntaxError) as error:
        raise UserError(f"task.custom: can't import {place} ({error})") from None
    if not (inspect.isclass(found := getattr(module, name, None)) and issubclass(found, Task)):
        raise UserError(f"task.custom: {place} has no subclass of stepwiser_jax.Task named {name!r}")
    return found, fingerprint(name, Path(inspect.getfile(found)).read_text("utf-8"))


def _from_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"stepwiser_task_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def generate(task: type[Task], seed: int, options: dict[str, Any]) -> list[tuple[Split, Problem]]:
    """Options are converted to the types that `generate` declares, since overrides give text."""
    try:
        drawn = list(pydantic.validate_call(task.generate)(seed, **options))
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise UserError(f"{task.__name__}.generate must take a seed and task.options. {faults}") from None
    for pair in drawn:
        match pair:
            case "train" | "validation" | "test", Problem(str(), str(), str() | None, str()):
                continue
        raise UserError(
            f"{task.__name__}.generate must yield train, validation or test, with a Problem whose fields are "
            f"text; it gave {pair!r:.200}"
        )
    return drawn
