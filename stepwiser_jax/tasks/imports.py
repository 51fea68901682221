"""The code that a user's file rests on, found by reading its imports and running none."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from stepwiser_jax.runtime.hashing import fingerprint


@dataclass
class Imports:
    own_package: str
    """Is read as the user's even if it is installed."""
    names: set[str] = field(default_factory=set)
    """All that is imported, as `module` or `module.member`."""
    files: dict[str, Path] = field(default_factory=dict)
    """The user's modules, by name."""
    hashes: dict[str, str] = field(default_factory=dict)
    """A hash of each of those, and the version of each installed distribution."""

    def read(self, path: Path, package: str | None) -> str:
        """Adds what the file imports, directly or not, and returns a hash of its syntax tree."""
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):  # Compiled, or broken and not imported yet.
            return hashlib.sha256(path.read_bytes()).hexdigest()
        for name in _imported(tree, package):
            self.add(name)
        return fingerprint(_plain(tree))

    def add(self, name: str) -> None:
        self.names.add(name)
        top = name.partition(".")[0]
        for spec in _specs(name) if top != "stepwiser_jax" else ():
            if not (spec.has_location and spec.origin) or spec.name in self.files:
                continue
            path = Path(spec.origin)
            installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
            if not installed and path.is_relative_to(Path(ast.__file__).parent):
                return
            if installed and top != self.own_package and (owners := _distributions().get(top)):
                self.hashes |= {f"{owner}==": importlib.metadata.version(owner) for owner in owners}
                return
            self.files[spec.name] = path
            self.hashes[spec.name] = self.read(path, spec.parent)


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _imported(tree: ast.AST, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                start = "." * level + (f"{module}." if module else "")
                names = [start + alias.name for alias in aliases]
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                names = [name]
            case _:
                continue
        for name in names:
            try:
                yield importlib.util.resolve_name(name, package)
            except ImportError:
                continue


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Those of `a`, `a.b` and `a.b.c`, as far as they are modules."""
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # `__main__` has none.
        return
    while spec:
        yield spec
        if not (parts and spec.submodule_search_locations):
            return
        # Under its last name alone, since a namespace package would look for its parent among those imported.
        found = PathFinder.find_spec(part := parts.pop(0), list(spec.submodule_search_locations))
        if found:
            found.submodule_search_locations = found.submodule_search_locations and [
                *found.submodule_search_locations
            ]
            found.name = f"{spec.name}.{part}"
        spec = found


def _plain(node: Any) -> Any:
    """A syntax tree as JSON, without docstrings or the empty parts that differ between Python's versions."""
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return {"f": [part for part in _plain(node.values) if part != "''"]}
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]


def _is_docstring(node: Any) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
    return False
