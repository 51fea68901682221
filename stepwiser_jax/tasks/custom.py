"""Loads a user's own subclass of `Task`."""

import importlib
import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import pydantic

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.tasks.imports import Imports
from stepwiser_jax.tasks.maths import Maths
from stepwiser_jax.tasks.pool import WorkerPool
from stepwiser_jax.tasks.task import Grade, Problem, Split, Status, Task

_MATHS = re.compile(r"stepwiser_jax\.(tasks\.maths|Maths)\b")

_modules: dict[str, Path] = {}
_folders: list[str] = []
"""What the last load added to `sys.modules` and `sys.path`."""


@dataclass
class Custom:
    source: str
    kind: type[Task]
    identity: dict[str, Any]
    file_hash: str
    seconds: float
    _generated: tuple[int, dict[str, Any]] | None = None

    def generate(self, seed: int, options: dict[str, Any]) -> list[tuple[Split, Problem]]:
        self._generated = seed, options
        return _generate(self.kind, seed, options)

    def build(self, splits: dict[Split, list[Problem]], dropped: dict[str, int]) -> Task:
        task = self.kind(splits, dropped)
        task.identity, task.file_hash = self.identity, self.file_hash
        if self._generated and (options := self._generated[1]):  # `generate` may leave them for the checker.
            task.identity = self.identity | {"custom": fingerprint(self.identity["custom"], options)}
        if getattr(task.check, "__func__", None) is not Task.check:
            arguments = self.source, self.identity, self._generated, splits, dropped
            task.check_workers = WorkerPool(f"{__name__}:start_checker", arguments, self.seconds)
        return task


def start_checker(
    source: str, identity: Any, generated: Any, splits: dict[Split, list[Problem]], dropped: dict[str, int]
) -> Callable[[str, str], Grade]:
    """Makes the task again in a worker, step by step, so that `check` finds all that those steps left for it."""
    if (custom := load_class(source, math.inf)).identity != identity:
        raise UserError(f"task.custom: the code of {source} changed during the run; start it again")
    if generated:
        custom.generate(*generated)
    task = custom.kind(splits, dropped)

    def check(answer: str, response: str) -> Grade:
        grade = task.check(answer, response)
        if not isinstance(grade, Grade) or grade.status not in get_args(Status):
            raise UserError(f"{custom.kind.__name__}.check must return a Grade; it gave {grade!r:.200}")
        return Grade(grade.status, None if grade.extracted is None else str(grade.extracted))

    return check


def load_class(source: str, seconds: float) -> Custom:
    """The class at `file.py:Name` or `module:Name`, as its files are now."""
    place, _, name = source.rpartition(":")
    if not place:
        raise UserError(
            f"task.custom must look like tasks.py:MyTask or package.module:MyTask, not {source!r}"
        )
    _forget_last_load()
    try:
        module = (
            _from_file(Path(place).expanduser()) if place.endswith(".py") else importlib.import_module(place)
        )
    except (OSError, ImportError, SyntaxError) as error:
        raise UserError(f"task.custom: can't import {place} ({error})") from None
    if not (inspect.isclass(kind := getattr(module, name, None)) and issubclass(kind, Task)):
        raise UserError(f"task.custom: {place} has no subclass of stepwiser_jax.Task named {name!r}")
    imports = Imports(own_package=module.__name__.partition(".")[0])
    tree = imports.read(Path(inspect.getfile(module)), module.__package__)
    if place.endswith(".py"):
        source = f"{module.__file__}:{name}"
    else:
        imports.add(place)
    _modules.update(imports.files)
    identity = {"custom": fingerprint(name, tree, imports.hashes)}
    if issubclass(kind, Maths) or any(_MATHS.match(each) for each in imports.names):
        identity = Maths.identity | identity
    return Custom(
        source, kind, identity, fingerprint(name, Path(inspect.getfile(kind)).read_text("utf-8")), seconds
    )


def _forget_last_load() -> None:
    while _modules:
        name, path = _modules.popitem()
        while name not in ("", "__main__"):  # With its packages, which may have no file.
            sys.modules.pop(name, None)
            name = name.rpartition(".")[0]
        with suppress(OSError):  # Bytecode is trusted if its source has the same size and second.
            Path(importlib.util.cache_from_source(str(path))).unlink()
    sys.path[:] = [folder for folder in sys.path if folder not in _folders]
    _folders.clear()
    importlib.invalidate_caches()


def _from_file(path: Path) -> ModuleType:
    """Its folder comes first while it loads, as a script's does, and then last, to hide none of our libraries."""
    module = ModuleType(f"stepwiser_task_{path.stem}")
    module.__file__, folder = str(path.absolute()), str(path.resolve().parent)
    code = compile(path.read_bytes(), module.__file__, "exec")
    sys.modules[module.__name__] = module
    if folder not in sys.path:
        sys.path.append(folder)
        _folders.append(folder)
    sys.path.insert(0, folder)
    before = set(sys.modules)
    try:
        exec(code, vars(module))
    finally:
        sys.path.remove(folder)
        for name in sys.modules.keys() - before:  # Also after a failure, which an edit may then mend.
            if (file := getattr(sys.modules[name], "__file__", None)) and Path(file).parent == Path(folder):
                _modules[name] = Path(file)
    return module


def _generate(task: type[Task], seed: int, options: dict[str, Any]) -> list[tuple[Split, Problem]]:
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
