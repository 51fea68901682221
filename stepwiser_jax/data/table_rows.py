"""Streams CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TextIO

from stepwiser_jax.data.limits import ROW_CHARACTERS
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log

_DELIMITERS = ",\t;|"
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.I)
_FIGURE = re.compile(r"[-\u2212($]*\d[\d.,\s]*([eE][+-]?\d+)?[%)-]?|=.*")
_POINT_DECIMAL = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
_TITLE_LINES = 30
"""The header is looked for among this many."""
_SAMPLE = 2**20
"""A column's decimal mark is told from this many characters of the file."""


class Cell(str):
    """Text that may stand for a number, a flag or a list."""


class SemicolonCell(Cell):
    """From a spreadsheet whose decimal mark is probably a comma."""


class UnsureCell(Cell):
    """From a column that doesn't show whether its decimal mark is a point or a comma."""


class Note(str):
    """A line among the rows that is a total or a remark."""


def table_rows(
    file: TextIO, name: str, is_field: Callable[[str], bool]
) -> Iterator[tuple[str, dict[str, Cell | None] | Note]]:
    """Each row with its place. The header is the first line with two names that `is_field` knows, or else one."""
    csv.field_size_limit(ROW_CHARACTERS)
    lines, top, size = _lines(file, name), [], 0
    while size < _SAMPLE and (line := next(lines, "")):
        top.append(line)
        size += len(line)
    if not "".join(top).strip():
        return
    splits = {
        (at, mark): _names(line, mark) for at, line in enumerate(top[:_TITLE_LINES]) for mark in _DELIMITERS
    }
    skipped, mark = max(
        splits,
        key=lambda key: (
            min(2, len(set(filter(is_field, splits[key])))),
            any(splits[key]),
            -key[0],
            len(splits[key]),
        ),
    )
    header, body = splits[skipped, mark], top[skipped + 1 :]
    if twice := [each for each in header if is_field(each) and header.count(each) > 1]:
        raise UserError(f"{name}, line {skipped + 1}: two columns are named {twice[0]!r}")
    kinds, padded = _kinds(body, mark, len(header)), mark != "\t" and f"{mark} " in top[skipped]
    least = len(header) - header.count("")
    for number, cells in _split(itertools.chain(body, lines), name, skipped + 2, mark, padded, least):
        place, filled = f"{name}, line {number}", [cell.strip() for cell in cells]
        if not any(filled) or filled == header:
            continue
        first, *others = filter(None, filled)
        if len(cells) == 1 < len(header) or (_TOTAL.fullmatch(first) and all(map(_FIGURE.fullmatch, others))):
            yield place, Note(mark.join(cells))
        elif any(filled[len(header) :]) or len(cells) < least:
            raise UserError(
                f"{place}: has {len(cells)} cells, and the header {len(header)}; quote any cell with {mark!r} in it"
            )
        else:
            row = zip(header, kinds, itertools.chain(cells, itertools.repeat("")), strict=False)
            yield (
                place,
                {column: kind(cell) if cell.strip() else None for column, kind, cell in row if column},
            )


def _split(
    lines: Iterator[str], name: str, number: int, mark: str, padded: bool, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line.

    Many TSV files know no quoting. So a quote is only text if it opens a cell that would run from one
    full row into another, or that is not well formed.
    """
    taken: list[str] = []

    def take(line: str) -> str:
        taken.append(line)
        return line

    def is_row(line: str) -> bool:
        return mark == "\t" and line.count(mark) >= width - 1 > 0 and not line.startswith(mark)

    reader = csv.reader(map(take, lines), delimiter=mark, strict=True, skipinitialspace=padded)
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            if unquoted := len(taken) > 1 and is_row(taken[0]) and is_row(taken[-1]):
                log.warning(
                    f"{name}, line {number}: its quote is read as text, since the next lines are rows too"
                )
        except csv.Error as error:
            if not (unquoted := is_row(taken[0]) and is_row(next(filter(str.strip, reversed(taken))))):
                raise UserError(
                    f"{name}, line {number}: {error}. "
                    "A cell that holds a quote must be in quotes, with its own doubled."
                ) from None
        yield from enumerate(
            [line.rstrip("\n").split(mark) for line in taken] if unquoted else [cells or []], number
        )
        number += len(taken)
        taken.clear()


def _kinds(lines: list[str], mark: str, width: int) -> list[type[Cell]]:
    """Commas and semicolons tell the decimal mark. With another separator, a column's own numbers must."""
    if mark in ",;":
        return [Cell if mark == "," else SemicolonCell] * width
    rows = (cells for line in lines if len(cells := line.split(mark)) >= width)
    points = {
        at for cells in rows for at, cell in enumerate(cells) if _POINT_DECIMAL.fullmatch(cell.strip(' "\n'))
    }
    return [Cell if at in points else UnsureCell for at in range(width)]


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS), ""), 1):
        if len(line) == ROW_CHARACTERS:
            raise UserError(f"{name}, line {number}: a row has over {ROW_CHARACTERS:,} characters")
        yield line.removeprefix("\ufeff").removesuffix("\x1a") or "\n"


def _names(line: str, mark: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True), [])
    ]
