"""The run directory: a folder per stage and fingerprint, holding committed Parquet shards."""

import copy
import io
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import grain
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from stepwiser_jax.runtime import hosts, meter
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.progress import progress
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.store.files import Row, read_record, write_bytes, write_record

VISIBLE_SECONDS = 120

T = TypeVar("T")


class Folder:
    """Where a stage keeps the work done for one set of settings and inputs.

    `inputs` are what the results depend on: settings, earlier stages' folders and JSON values.
    """

    def __init__(self, run_dir: epath.Path, stage: str, **inputs: Any) -> None:
        self.stage = stage
        self.needs = [value for value in inputs.values() if isinstance(value, Folder)]
        self.inputs: dict[str, Any] = {
            name: value.identity() if isinstance(value, Settings | Folder) else value
            for name, value in inputs.items()
        }
        self.path = run_dir / stage / fingerprint(self.inputs)
        self._record = self.path / "stage.json"
        self._started: meter.Reading | None = None

    def identity(self) -> str:
        return f"{self.stage}/{self.path.name}"

    @property
    def finished(self) -> bool:
        return (self.path / "done.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        return read_record(self.path / "done.json")["summary"]

    def run(self, work: Callable[[], dict[str, Any]]) -> None:
        """Does the stage's `work` on all hosts, and commits the first host's summary."""
        earlier = hosts.on_first(lambda: read_record(self._record) if self._record.exists() else {})
        self._started, self._earlier = meter.read(), earlier
        self.save_clock()
        hosts.wait()
        summary = work()
        tokens, done = sum(hosts.gather(meter.read(self._started).tokens)), self.path / "done.json"
        hosts.on_first(
            lambda: write_record(done, {"summary": {**summary, "seconds": self.save_clock(tokens)}})
        )
        _until_visible(done.exists, done)

    def save_clock(self, tokens: int | None = None) -> float:
        """Records the time and tokens spent so far, so that they count across restarts.

        The first host keeps the clock. Without this start's `tokens`, it takes each host to have done as many.
        """
        if self._started is None or hosts.index() > 0:
            return 0
        spent = meter.read(self._started)
        seconds = round(self._earlier.get("seconds", 0) + spent.seconds, 2)
        tokens = self._earlier.get("tokens", 0) + (hosts.count() * spent.tokens if tokens is None else tokens)
        write_record(self._record, {"inputs": self.inputs, "seconds": seconds, "tokens": tokens})
        return seconds

    def part(self, name: str) -> "Folder":
        """A folder inside this one, for a second model. The time spent there counts here."""
        part = copy.copy(self)
        part.path = self.path / name
        return part

    def has(self, name: str) -> bool:
        return (self.path / f"{name}.json").exists()

    def write(self, name: str, rows: Sequence[Row]) -> None:
        """Writes a shard. Its marker, written last, commits it."""
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        write_bytes(self.path / f"{name}.parquet", buffer.getvalue())
        write_record(self.path / f"{name}.json", {"rows": len(rows)})

    def discard(self, names: Sequence[str]) -> None:
        for name in self._committed().intersection(names):
            for suffix in ("json", "parquet"):
                (self.path / f"{name}.{suffix}").unlink()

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
    ) -> None:
        """Commits `work(shard)` for every shard of `size` items that isn't committed yet."""
        shards = grain.MapDataset.source(items).batch(size, batch_fn=list) if items else []
        sizes = {f"{prefix}-{at:05d}": min(size, len(items) - at * size) for at in range(len(shards))}
        number = {name: at for at, name in enumerate(sizes)}
        missing = self.missing(list(sizes))
        done = len(items) - sum(sizes[name] for name in missing)
        with progress(f"{self.stage} {prefix}", len(items), "item", done) as advance:
            for name in self.make(missing, lambda name: work(shards[number[name]])):
                advance(sizes[name])

    def missing(self, names: Sequence[str]) -> list[str]:
        """Those that aren't committed, as the first host sees it."""
        return hosts.on_first(lambda: sorted(set(names) - self._committed()))

    def make(self, names: Sequence[str], work: Callable[[str], Sequence[Row]]) -> Iterator[str]:
        """The hosts commit `work(name)` for each name between them. Yields the names as they are dealt with."""
        passed = 0
        for at, name in hosts.claim(names):
            self.write(name, work(name))
            self.save_clock()
            yield from names[passed : (passed := at + 1)]
        self.await_shards(names)
        yield from names[passed:]

    def await_shards(self, names: Sequence[str]) -> None:
        """Waits for all hosts, and then until this one sees the shards that they have written."""
        hosts.wait()
        _until_visible(lambda: self._committed() >= set(names), self.path)

    def _committed(self) -> set[str]:
        return {path.stem for path in self.path.glob("*.json")}


def _until_visible(visible: Callable[[], bool], path: epath.Path) -> None:
    """A network file system may show another host's files a minute late."""
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not visible():
        if time.monotonic() > deadline:
            raise UserError(
                f"host {hosts.index()} can't see what the others wrote in {path}: "
                "run_dir must be a bucket, or a disk that all hosts share"
            )
        time.sleep(1)
