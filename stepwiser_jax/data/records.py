"""Finds data files and reads their rows."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.pins import download

SUFFIXES = (".jsonl", ".json", ".parquet")


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    place: str
    """The file and line or row, for messages."""

    def error(self, message: str) -> UserError:
        return UserError(f"{self.place}: {message}")

    def pick(self, *names: str) -> Any:
        """The value of the first of `names` that the row has."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
        raise self.error(f"has no {' or '.join(map(repr, names))} field, only {list(self.fields)}")

    def text(self, *names: str) -> str:
        value = self.pick(*names)
        if not isinstance(value, str):
            raise self.error(f"{names[0]!r} must be text, not {value!r:.40}")
        return clean(value)


def clean(text: str) -> str:
    """Replaces lone surrogates, which JSON can hold but tokenizers and Parquet can't."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def find_files(source: str) -> list[epath.Path]:
    """The data files at `source`: a file, a folder, or `hf:owner/name[@revision][/path]` on the Hub."""
    path = _from_hub(source) if source.startswith("hf:") else epath.Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{source} doesn't exist")
    files = sorted(file for file in path.iterdir() if file.suffix in SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise UserError(f"{source} holds no {', '.join(SUFFIXES)} file")
    return files


def _from_hub(source: str) -> epath.Path:
    owner, name, inside, *_ = [*source.removeprefix("hf:").split("/", 2), "", ""]
    name, _, revision = name.partition("@")
    try:
        folder = download(
            f"{owner}/{name}", "dataset", revision or None, [inside, f"{inside}/*"] if inside else None
        )
    except Exception as error:  # The client's errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"can't fetch {source} ({reason}). Check the name and network, or give a local path."
        ) from None
    return epath.Path(folder) / inside


def read_records(path: epath.Path) -> Iterator[Record]:
    """The rows of a JSON Lines file, a JSON array or a Parquet table."""
    for place, fields in _parquet(path) if path.suffix == ".parquet" else _json(path):
        if not isinstance(fields, dict):
            raise UserError(f"{place}: expected an object, not {fields!r:.40}")
        yield Record(fields, place)


def _parquet(path: epath.Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open("rb") as file:
            rows = (row for batch in pq.ParquetFile(file).iter_batches() for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _json(path: epath.Path) -> Iterator[tuple[str, Any]]:
    try:
        data = path.read_bytes()
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except OSError as error:
        raise UserError(f"can't read {path}: {error}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    # One value after another covers JSON Lines, an array, and objects printed over several lines.
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (start := _skip_space(text, at)) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise UserError(f"{path}, line {line}: nested too deeply, or holds too long a number") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, at)


def _skip_space(text: str, at: int) -> int:
    while at < len(text) and text[at].isspace():
        at += 1
    return at
