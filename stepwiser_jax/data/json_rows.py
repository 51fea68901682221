"""Streams JSON Lines, arrays and objects printed over several lines: all are one value after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from stepwiser_jax.data.limits import NESTING, ROW_CHARACTERS
from stepwiser_jax.runtime.errors import UserError

_BLOCK = 2**20
_VISIBLE = re.compile(r"[^\s\ufeff\x1a]")
"""Joined files leave byte-order marks between rows, and Windows may end a file with Ctrl-Z."""
_DECODER = json.JSONDecoder(strict=False)


def json_rows(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Each row with its place."""
    stream, rows = _Stream(file, name), 0
    while stream.peek():
        if not stream.take("["):
            yield f"{name}, line {stream.line}", stream.value()
            stream.take(",")
            continue
        while not stream.take("]"):
            yield f"{name}, row {(rows := rows + 1)}", stream.value()
            if not stream.take(",") and stream.peek() != "]":
                raise stream.error("not valid JSON (expecting , or ]; is the file cut short?)")


class _Stream:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name, self._text, self._at, self.line = file, name, "", 0, 1

    def error(self, message: str) -> UserError:
        return UserError(f"{self._name}, line {self.line}: {message}")

    def peek(self) -> str:
        """Skips white space. Empty at the end of the file."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while not (decoded := self._decode()):
            pass
        value, end = decoded
        if self._text.count("[", self._at, end) + self._text.count(
            "{", self._at, end
        ) > NESTING and _too_deep(value):
            raise self.error(f"is nested more than {NESTING} deep")
        self._move(end)
        return value

    def _decode(self) -> tuple[Any, int] | None:
        """None if the value may go on past what has been read, in which case more is read."""
        try:
            return _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16:
                if len(self._text) - self._at >= ROW_CHARACTERS:
                    raise self.error(f"a row has over {ROW_CHARACTERS:,} characters") from None
                if self._read():
                    return None
            self._move(error.pos)
            hint = "; a backslash is written \\\\" if "escape" in error.msg else ""
            raise self.error(f"not valid JSON ({error.msg}{hint})") from None
        except RecursionError:
            raise self.error(f"is nested more than {NESTING} deep") from None
        except ValueError:
            raise self.error("holds too long a number") from None

    def _read(self) -> bool:
        """Doubles what is held of a long row, so that its repeated decoding takes linear time."""
        held = len(self._text) - self._at
        if more := self._file.read(min(max(_BLOCK, held), ROW_CHARACTERS - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(NESTING):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
