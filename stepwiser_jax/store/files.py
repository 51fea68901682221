"""Writes files whole or not at all, on disks and in buckets."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from etils import epath

from stepwiser_jax.runtime.errors import UserError

FORMAT_VERSION = 2

Row = dict[str, Any]


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


@contextmanager
def writing(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Storage clients and TensorStore have errors of their own.
        raise UserError(
            f"can't write {path}: {str(error)[:300]}\n"
            "What was saved before is intact. Free some space or mend the storage, and run the same command."
        ) from error


def write_bytes(path: epath.Path, data: bytes) -> None:
    """Writes all of `data` or nothing. Object stores do so by themselves; disks need a flush and a rename."""
    with writing(path):
        if is_remote(path):
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.parent / f".{path.name}.partial"
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def write_text(path: epath.Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_lines(path: epath.Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes JSON Lines, each of which carries the format's version."""
    write_text(
        path, "".join(json.dumps({"version": FORMAT_VERSION, **row}, default=str) + "\n" for row in rows)
    )


def write_record(path: epath.Path, values: Mapping[str, Any]) -> None:
    """Writes a JSON object that carries the format's version."""
    write_text(path, json.dumps({"version": FORMAT_VERSION, **values}, indent=1) + "\n")


def read_record(path: epath.Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text())
        version = values.pop("version")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is missing, damaged or not written by stepwiser ({error!r})") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade."
        )
    return values
