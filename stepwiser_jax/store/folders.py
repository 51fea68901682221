"""Where a stage keeps the work done for one set of inputs: committed Parquet shards, checkpoints and a record."""

import copy
import io
import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import fsspec
import grain
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from stepwiser_jax.runtime import hosts, meter
from stepwiser_jax.runtime.errors import Unavailable, UserError
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.runtime.progress import progress
from stepwiser_jax.store.files import Row, read_bytes, read_record, write_bytes, write_record
from stepwiser_jax.store.inputs import ANY, as_record, differences, with_any
from stepwiser_jax.store.upgrade import Present, lost_files, samples_record, upgrade_stage

VISIBLE_SECONDS = 120
CHECKPOINTS = {
    "sft": "latest",
    "critique": "latest",
    "train_judge": "best",
    "select": "latest",
    "train_policy": "latest",
}
"""Where each stage that trains leaves its model."""
STORES = {"samples": "annotate", "critiques": "critique"}
"""Folders of costly replies, and the stage that fills each. They are never finished, and serve many of its folders."""
JUDGE_CARD = "judge.json"

T = TypeVar("T")


class Folder:
    """Its name is opaque: a folder is found by comparing the inputs in its record with those that are wanted."""

    def __init__(
        self, path: epath.Path, record: dict[str, Any] | None = None, stage: str | None = None
    ) -> None:
        self.path, self.stage = path, stage or path.parent.name
        self.record = record or {"inputs": {}, "attempt": 0}
        self._record_path = path / "stage.json"
        self._started: meter.Reading | None = None

    @classmethod
    def open(cls, path: epath.Path, present: Present | None = None) -> "Folder | None":
        """None if no stage has started there."""
        # A judge's folder may have been copied out of its run.
        copied = path.parent.name not in CHECKPOINTS and (path / JUDGE_CARD).exists()
        stage = "train_judge" if copied else path.parent.name
        if (path / "stage.json").exists():
            return cls(path, upgrade_stage(path, stage, read_record(path / "stage.json"), present), stage)
        return cls(path, record) if stage == "samples" and (record := samples_record(path, present)) else None

    @classmethod
    def new(cls, run_dir: epath.Path, stage: str, inputs: dict[str, Any], attempt: int = 0) -> "Folder":
        name = fingerprint(with_any(inputs, "check_seconds"), attempt)
        return cls(run_dir / stage / name, {"inputs": inputs, "attempt": attempt})

    @property
    def inputs(self) -> dict[str, Any]:
        return self.record["inputs"]

    @property
    def upgraded(self) -> bool:
        """Whether it was stored in format 1, and its record has not been written since."""
        stored = read_record(self._record_path) if self.started else {}
        return "version_1" in self.record and "attempt" not in stored

    def identity(self) -> str:
        in_run = self.path.parent.name == self.stage
        return (
            f"{self.stage}/{self.path.name if in_run else fingerprint(self.inputs, self.record['attempt'])}"
        )

    def serves(self, inputs: dict[str, Any]) -> bool:
        return not any(differences(self.inputs, inputs))

    @property
    def started(self) -> bool:
        return self._record_path.exists()

    @property
    def finished(self) -> bool:
        return (self.path / "done.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        return read_record(self.path / "done.json")["summary"]

    @property
    def checkpoint(self) -> epath.Path:
        return self.path / CHECKPOINTS[self.stage]

    def damage(self) -> list[str]:
        """The files of a finished stage that are gone, or have changed in size."""
        try:
            done = read_record(self.path / "done.json")
        except Unavailable:
            raise
        except UserError:
            return ["done.json"] * self.finished
        if "files" not in done:
            return lost_files(self.path, self.stage, self.record["version_1"], done["summary"])
        sizes = self._results()
        return [name for name, size in done["files"].items() if sizes.get(name) != size]

    def reopen(self, damage: Sequence[str]) -> None:
        """Makes a finished stage unfinished, without its damaged shards."""
        self.discard([name.rpartition(".")[0] for name in damage if name.endswith((".json", ".parquet"))])
        (self.path / "done.json").unlink(missing_ok=True)

    def run(self, work: Callable[[], dict[str, Any]]) -> None:
        """Does the stage's `work` on all hosts, and commits the first host's summary."""
        self._started, self._earlier = meter.read(), dict(self.record)
        self.save_clock()
        hosts.wait()
        summary = work()
        self._note_timeouts()
        tokens = sum(hosts.gather(meter.read(self._started).tokens))
        hosts.on_first(
            lambda: self._finish({**summary, "seconds": self.save_clock(tokens)}, self._timed_out())
        )
        _until_visible(lambda: self.finished, self.path / "done.json")

    def adopt(self, inputs: dict[str, Any]) -> None:
        """Gives a folder that serves `inputs` their record, and if it is finished, the list of its files."""
        timed_out = self.inputs.get("checker", {}).get("check_seconds", ANY) != ANY
        self.save(inputs=inputs)
        if self.finished:
            self._finish(self.summary, timed_out)

    def _finish(self, summary: dict[str, Any], timed_out: bool) -> None:
        """Where no answer check ran out of time, another time limit would give the same results."""
        write_record(self.path / "done.json", {"summary": summary, "files": self._results()})
        self.save(inputs=self.inputs if timed_out else with_any(self.inputs, "check_seconds"))

    def save(self, **changes: Any) -> None:
        self.record = self.record | changes
        write_record(self._record_path, self.record)

    def save_clock(self, tokens: int | None = None) -> float:
        """Records the time and tokens spent so far, so that they count across restarts.

        The first host keeps the clock. Without this start's `tokens`, it takes each host to have done as many.
        """
        self._note_timeouts()
        if self._started is None or hosts.index() > 0:
            return 0
        spent = meter.read(self._started)
        seconds = round(self._earlier.get("seconds", 0) + spent.seconds, 2)
        tokens = self._earlier.get("tokens", 0) + (hosts.count() * spent.tokens if tokens is None else tokens)
        self.save(seconds=seconds, tokens=tokens)
        return seconds

    def _note_timeouts(self) -> None:
        if self._started and meter.read(self._started).timeouts and not self._timed_out():
            write_record(self._record_path.parent / f"timeouts_{hosts.index()}.json", {})

    def _timed_out(self) -> bool:
        return any(self._record_path.parent.glob("timeouts_*.json"))

    def _results(self) -> dict[str, int]:
        """The size of each file that is read later. Logs and the state for resuming may be deleted."""
        model = f"{CHECKPOINTS.get(self.stage)}/"
        return {
            name: size
            for name, size in file_sizes(self.path).items()
            if (name.startswith(model) and "/optimiser/" not in name)
            or not ("/" in name or name.startswith((".", "stage.json", "done.json", "metrics.jsonl")))
        }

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
        write_record(self.path / f"{name}.json", {"rows": len(rows), "crc32": zlib.crc32(buffer.getvalue())})

    def discard(self, names: Sequence[str]) -> None:
        for name, suffix in itertools.product(
            sorted(self._stored().intersection(names)), ("json", "parquet")
        ):
            (self.path / f"{name}.{suffix}").unlink(missing_ok=True)

    def table(self, name: str) -> pa.Table:
        marker, path = read_record(self.path / f"{name}.json"), self.path / f"{name}.parquet"
        try:
            if zlib.crc32(data := read_bytes(path)) != marker.get("crc32", zlib.crc32(data)):
                raise OSError("its checksum has changed")
            return pq.read_table(pa.BufferReader(data), use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise UserError(
                f"{path} should hold {marker['rows']} rows but can't be read ({error}). "
                f"Delete {name}.json beside it and run that config again, which makes the shard again."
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
            rows = work(name)
            self._note_timeouts()
            self.write(name, rows)
            self.save_clock()
            yield from names[passed : (passed := at + 1)]
        self.await_shards(names)
        yield from names[passed:]

    def await_shards(self, names: Sequence[str]) -> None:
        """Waits for all hosts, and then until this one sees the shards that they have written."""
        hosts.wait()
        _until_visible(lambda: self._committed() >= set(names), self.path)

    def _stored(self) -> set[str]:
        return self._committed() | {path.stem for path in self.path.glob("*.parquet")}

    def _committed(self) -> set[str]:
        return {path.stem for path in self.path.glob("*.json")}


def stored_folders(run_dir: epath.Path, stage: str, present: Present | None = None) -> list[Folder]:
    opened = (Folder.open(path, present) for path in sorted(run_dir.glob(f"{stage}/*"), key=str))
    return [folder for folder in opened if folder]


def scratch_folder(kind: str, inputs: Any) -> Folder:
    """Where a command that has no run directory keeps its work, so that it resumes. `inputs` are as a stage's."""
    cache = epath.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Folder.new(cache / "stepwiser", kind, as_record(inputs))


def file_sizes(folder: epath.Path) -> dict[str, int]:
    """By path within `folder`, from one listing."""
    system, root = fsspec.url_to_fs(str(folder))
    listed = system.find(root, detail=True)
    return {name.removeprefix(root).lstrip("/"): about["size"] for name, about in sorted(listed.items())}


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
