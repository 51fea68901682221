"""The run directory: a folder per stage and fingerprint, holding committed Parquet shards."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import grain
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.progress import progress
from stepwiser_jax.runtime.settings import Settings

FORMAT_VERSION = 1

Row = dict[str, Any]
T = TypeVar("T")


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


def write_text(path: epath.Path, text: str) -> None:
    """Writes all of `text` or nothing. Object stores do so by themselves; local disks need a rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):
        path.write_text(text)
    else:
        partial = path.parent / f".{path.name}.partial"
        partial.write_text(text)
        partial.replace(path)


def write_record(path: epath.Path, values: Mapping[str, Any]) -> None:
    """Writes a JSON object that carries the format's version."""
    write_text(path, json.dumps({"version": FORMAT_VERSION, **values}, indent=1) + "\n")


def read_record(path: epath.Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text())
        version = values.pop("version")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is missing, damaged or not written by stepwiser ({error!r})") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade.")
    return values


class Folder:
    """Where a stage keeps the work done for one set of settings and inputs.

    `inputs` are what the results depend on: settings, earlier stages' folders and JSON values.
    """

    def __init__(self, run_dir: epath.Path, stage: str, **inputs: Any) -> None:
        self.stage = stage
        self.needs = [value for value in inputs.values() if isinstance(value, Folder)]
        self._inputs = {
            name: value.identity() if isinstance(value, Settings | Folder) else value
            for name, value in inputs.items()
        }
        self.path = run_dir / stage / fingerprint(self._inputs)
        self._started: float | None = None

    def identity(self) -> str:
        return f"{self.stage}/{self.path.name}"

    @property
    def finished(self) -> bool:
        return (self.path / "done.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        return read_record(self.path / "done.json")["summary"]

    def run(self, work: Callable[[], dict[str, Any]]) -> None:
        """Does the stage's `work` and commits the summary that it returns."""
        record = self.path / "stage.json"
        self._started = time.monotonic() - (read_record(record)["seconds"] if record.exists() else 0)
        self.save_clock()
        summary = work()
        write_record(self.path / "done.json", {"summary": {**summary, "seconds": self.save_clock()}})

    def save_clock(self) -> float:
        """Records the time spent so far, so that a stage's `seconds` counts across restarts."""
        seconds = 0 if self._started is None else round(time.monotonic() - self._started, 2)
        write_record(self.path / "stage.json", {"inputs": self._inputs, "seconds": seconds})
        return seconds

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.json").exists()

    def write(self, name: str, rows: Sequence[Row]) -> None:
        """Writes a shard. Its marker, written last, commits it."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / f"{name}.parquet").open("wb") as file:
            pq.write_table(pa.Table.from_pylist(rows), file)
        write_record(self.path / f"{name}.json", {"rows": len(rows)})

    def table(self, name: str) -> pa.Table:
        count, path = read_record(self.path / f"{name}.json")["rows"], self.path / f"{name}.parquet"
        try:
            return pq.read_table(pa.BufferReader(path.read_bytes()), use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise UserError(
                f"{path} should hold {count} rows but can't be read ({error}). "
                f"Delete {name}.json and done.json beside it to make it again."
            ) from None

    def names(self, prefix: str) -> list[str]:
        """The committed shards whose names start with `prefix`, in order."""
        return sorted(path.stem for path in self.path.glob(f"{prefix}-*.json"))

    def rows(self, prefix: str) -> Iterator[Row]:
        for name in self.names(prefix):
            yield from self.table(name).to_pylist()

    def fill(
        self,
        prefix: str,
        items: Sequence[T],
        size: int,
        work: Callable[[list[T]], Sequence[Row]],
        tokens: Callable[[], int] = lambda: 0,
    ) -> None:
        """Commits `work(shard)` for every shard of `size` items that isn't committed yet."""
        shards = grain.MapDataset.source(items).batch(size, batch_fn=list) if items else []
        names = [f"{prefix}-{index:05d}" for index in range(len(shards))]
        missing = [index for index, name in enumerate(names) if not self.has(name)]
        done = len(items) - sum(min(size, len(items) - index * size) for index in missing)
        with progress(f"{self.stage} {prefix}", len(items), "item", tokens, done) as advance:
            for index in missing:
                shard = shards[index]
                self.write(names[index], work(shard))
                self.save_clock()
                advance(len(shard))
