"""The rows of a data file, whatever its format."""

import ast
import contextlib
import functools
import json
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from etils import epath

from stepwiser_jax.data.fields import KNOWN, Field, plain_name
from stepwiser_jax.data.json_rows import json_rows
from stepwiser_jax.data.limits import ROW_CHARACTERS
from stepwiser_jax.data.table_rows import Cell, Note, table_rows
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.text import as_text, open_bytes

Renames = Mapping[str, str]
"""Our name for a field, and the file's. A dot in that reaches into an object."""

_FOREIGN = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x80\x04\x95": "a pickle",
    b"ARROW1": "an Arrow file",
}


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    """Those that we know are under their plain names."""
    place: str
    """The file and line or row, for messages."""

    @classmethod
    def of(cls, row: Any, place: str, renames: Renames | None = None) -> "Record":
        if not isinstance(row, dict):
            raise UserError(f"{place}: expected an object, not {reprlib.repr(row)}")
        record = cls(dict(zip(_plain_names(tuple(row)), row.values(), strict=True)), place)
        return (
            cls(record.fields | {ours: record.at(theirs) for ours, theirs in renames.items()}, place)
            if renames
            else record
        )

    def error(self, message: str) -> UserError:
        return UserError(f"{self.place}: {message}")

    def id(self, default: Any, names: tuple[str, ...] = ("id",)) -> Any:
        """Tables turn 7 into 7.0, or into text."""
        key = next((self.fields[name] for name in names if self.fields.get(name) is not None), default)
        if isinstance(key, Cell):
            whole = re.fullmatch(r"(0|[1-9]\d{0,30})(\.0)?", key := key.strip())
            return int(whole[1]) if whole else key
        return int(key) if isinstance(key, float) and key.is_integer() else key

    def has(self, field: Field) -> bool:
        return not self.fields.keys().isdisjoint(field.names)

    def name_of(self, field: Field) -> str | None:
        if name := next((name for name in field.usual if name in self.fields), None):
            return name
        found = [name for name in field.others if self.fields.get(name) not in (None, "")]
        if len(found) > 1:
            raise self.error(
                f"the {field.usual[0]} could be any of {found}. {_advice(field.usual[0], found[0])}"
            )
        return next(iter(found or (name for name in field.others if name in self.fields)), None)

    def need(self, field: Field) -> str:
        """The name under which the row has `field`."""
        if not (name := self.name_of(field)):
            raise self.lacks(*field.usual)
        return name

    def lacks(self, *names: str) -> UserError:
        wanted = " or ".join(map(repr, names))
        return self.error(
            f"has no {wanted} field, only {list(self.fields)!r:.300}. {_advice(names[0], 'NAME')}"
        )

    def pick(self, *names: str) -> Any:
        """The value of the first of `names` that the row has."""
        for name in names:
            if name in self.fields:
                return self.fields[name]
        raise self.error(f"has no {' or '.join(map(repr, names))} field, only {list(self.fields)!r:.300}")

    def text(self, *names: str) -> str:
        value = self.pick(*names)
        if not isinstance(value, str):
            raise self.error(f"{names[0]!r} must be text, not {reprlib.repr(value)}")
        if len(value) > ROW_CHARACTERS:
            raise self.error(f"{names[0]!r} has over {ROW_CHARACTERS:,} characters")
        return clean(value)

    def value(self, name: str) -> Any:
        """A number, flag or list, even if it was saved as text. None if the row has none."""
        if isinstance(value := self.fields.get(name), str):
            text = value.strip()
            if not text.startswith(("[", "{")):
                text = unicodedata.normalize("NFKC", text[:1000]).lower().replace("\u2212", "-") or "null"
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(text, strict=False)
            # Pandas writes a list as Python prints it. An array's print lacks the commas, and would be misread.
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if (
                    text.startswith(("['", '["', "[{'", "{'"))
                    and repr(found := ast.literal_eval(text)) == text
                ):
                    return found
        return value

    def listed(self, name: str) -> list[Any] | None:
        """The field, if it is a list. A table's cell holds one only of texts or objects: `[0, 1]` is an interval."""
        if not isinstance(value := self.fields.get(name), Cell):
            return value if isinstance(value, list) else None
        value = self.value(name)
        return (
            value if isinstance(value, list) and all(isinstance(each, str | dict) for each in value) else None
        )

    def at(self, path: str) -> Any:
        """The field that a user names, however it is spelt. A dot reaches into an object."""
        if (
            name := next((name for name in self.fields if plain_name(name) == plain_name(path)), None)
        ) is not None:
            return self.fields[path if path in self.fields else name]
        outer, dot, inner = path.partition(".")
        return Record.of(self.at(outer), self.place).at(inner) if dot else self.pick(path)


def clean(text: str) -> str:
    """Replaces lone surrogates, which JSON can hold but tokenizers and Parquet can't."""
    return str(text) if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def skip_note(place: str, note: str) -> None:
    log.warning(f"{place}: skipped {note!r:.60}, which looks like a note or a total")


def read_records(
    path: epath.Path, renames: Renames | None = None, on_note: Callable[[str, str], None] = skip_note
) -> Iterator[Record]:
    """`on_note` is given the place and text of each line of a table that is no row."""
    wanted = KNOWN | {plain_name(column) for column in (renames or {}).values()}
    for place, row in read_rows(path, wanted):
        if isinstance(row, Note):
            on_note(place, row)
        else:
            yield Record.of(row, place, renames)


def read_rows(path: epath.Path, wanted: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Each with its place. A table's header is told by the `wanted` names.

    The first bytes tell gzip and Parquet. Text is JSON or a table by its suffix, or else by its first character.
    """
    with open_bytes(path) as file:
        head = file.peek()[:4096]
        if kind := next((kind for magic, kind in _FOREIGN.items() if head.startswith(magic)), None):
            raise UserError(f"{path} is {kind}; save it as CSV, JSON Lines or Parquet")
        if head.startswith(b"PAR1") or format_of(path) == ".parquet":
            yield from _parquet_rows(file, path)
            return
        bracket = head.lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff").startswith((b"{", b"["))
        is_json = "json" in format_of(path) or (bracket and format_of(path) not in (".csv", ".tsv"))
        with as_text(file, path) as text:
            rows = (
                json_rows(text, str(path))
                if is_json
                else table_rows(text, str(path), lambda name: plain_name(name) in wanted)
            )
            yield from rows


def format_of(path: epath.Path) -> str:
    return _unzipped(path).suffix.lower()


def stem_of(path: epath.Path) -> str:
    return _unzipped(path).stem


def _unzipped(path: epath.Path) -> epath.Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _parquet_rows(file: Any, path: epath.Path) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa  # It reserves much memory, which other formats have no need of.
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20).iter_batches(
            1024, use_threads=False
        )
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


@functools.lru_cache(256)
def _plain_names(columns: tuple[str, ...]) -> list[str]:
    """Columns that would get one name keep their own."""
    plain = list(map(plain_name, columns))
    counts = Counter(plain)
    return [
        name if name in KNOWN and counts[name] == 1 else own for own, name in zip(columns, plain, strict=True)
    ]


def _advice(ours: str, theirs: str) -> str:
    return f"Rename it to {ours}, or give a command --field {ours}={theirs}, or a config task.fields."
