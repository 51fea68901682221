"""Streams JSON Lines, arrays and objects printed over several lines: all are one value after another.

Python's decoder reads each value. ijson would refuse the NaN and the long integers that Python itself writes.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from stepwiser_jax.data.limits import NESTING, ROW_CHARACTERS
from stepwiser_jax.runtime.errors import UserError

_BLOCK = 2**20
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
"""Joined files leave byte-order marks between rows, and Windows may end a file with Ctrl-Z."""
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda word: None if word == "NaN" else float(word))
"""Pandas writes NaN for whatever is missing, text included."""


def json_rows(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Each row with its place."""
    text, at, line, rows, in_array = "", 0, 1, 0, False

    def error(message: str, where: int) -> UserError:
        number = line + text.count("\n", at, where)
        return UserError(f"{name}, line {number}: {message}")

    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            row, end = _DECODER.raw_decode(text, at)
            if text.count("[", at, end) + text.count("{", at, end) > NESTING and _too_deep(row):
                raise RecursionError
        except json.JSONDecodeError as fault:
            if (
                fault.msg.startswith("Unterminated") or len(text) - fault.pos < 16
            ):  # It may go on in the file.
                if (held := len(text) - at) >= ROW_CHARACTERS:
                    raise error(f"a row has over {ROW_CHARACTERS:,} characters", at) from None
                # Doubling what is held of a long row keeps its repeated decoding linear.
                if more := file.read(min(max(_BLOCK, held), ROW_CHARACTERS - held)):
                    text, at = text[at:] + more, 0
                    continue
                if not held and not in_array:
                    return
            hint = "; is the file cut short?" if fault.pos == len(text) else ""
            hint = "; a backslash is written \\\\" if "escape" in fault.msg else hint
            raise error(f"not valid JSON ({fault.msg}{hint})", fault.pos) from None
        except RecursionError:
            raise error(f"is nested more than {NESTING} deep", at) from None
        except ValueError:
            raise error("holds too long a number", at) from None
        rows += in_array
        yield f"{name}, row {rows}" if in_array else f"{name}, line {line}", row
        line, at = line + text.count("\n", at, end), end


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(NESTING):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
