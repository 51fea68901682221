"""A stage's inputs as plain JSON, and how two sets of them differ."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

ANY = "<any>"
"""Stands in a stored record for an input that its results are kept for, whatever its value."""


def as_record(value: Any, visit: Callable[[Any], None] = lambda _: None) -> Any:
    """What has an `identity` stands for that. A dataclass stands for its fields, less the dotted keys that it
    calls `unused`. `visit` sees every value on the way."""
    visit(value)
    if hasattr(value, "identity"):
        return as_record(value.identity() if callable(value.identity) else value.identity, visit)
    if dataclasses.is_dataclass(value):
        unused = sorted(getattr(value, "unused", ()))
        names = (field.name for field in dataclasses.fields(value))
        record = {name: as_record(getattr(value, name), visit) for name in names if name not in unused}
        for *path, key in (each.split(".") for each in unused):
            inner = record
            for name in path:
                inner = inner[name]
            inner.pop(key, None)
        return record
    if isinstance(value, Mapping):
        return {key: as_record(each, visit) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_record(each, visit) for each in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a stage's input must be JSON, a dataclass, or have an identity; not {value!r}")
    return value


def differences(stored: Any, wanted: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key with its two values. Keys that only `stored` has don't count: they now do nothing."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for name, value in wanted.items():
            yield from differences(stored.get(name, ...), value, f"{key}.{name}".lstrip("."))
    elif stored not in (wanted, ANY):
        yield key, stored, wanted


def with_any(inputs: dict[str, Any], key: str) -> dict[str, Any]:
    """With `ANY` for that key, at every depth."""
    return json.loads(json.dumps(inputs), object_hook=lambda each: each | {key: ANY} if key in each else each)
