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
_SUMMARY = re.compile("(grand |sub)?total:?|sum|average|mean", re.I)
_TITLE_LINES = 30
"""The header is looked for among this many."""


class Cell(str):
    """Text that may stand for a number, a flag or a list."""


class SemicolonCell(Cell):
    """From a spreadsheet whose decimal mark is probably a comma."""


def table_rows(
    file: TextIO, name: str, is_field: Callable[[str], bool]
) -> Iterator[tuple[str, dict[str, Cell | None]]]:
    """Each row with its place. The header is the first line with two names that `is_field` knows, or else one."""
    csv.field_size_limit(ROW_CHARACTERS)
    lines = _lines(file, name)
    top: list[str] = []
    while len(top) < _TITLE_LINES and sum(map(len, top)) < ROW_CHARACTERS and (line := next(lines, "")):
        top.append(line)
    if not "".join(top).strip():
        return
    splits = {(at, mark): _names(line, mark) for at, line in enumerate(top) for mark in _DELIMITERS}
    skipped, mark = max(
        splits,
        key=lambda key: (
            min(2, len(set(filter(is_field, splits[key])))),
            any(splits[key]),
            -key[0],
            len(splits[key]),
        ),
    )
    header, kind = splits[skipped, mark], SemicolonCell if mark == ";" else Cell
    if twice := [each for each in header if is_field(each) and header.count(each) > 1]:
        raise UserError(f"{name}, line {skipped + 1}: two columns are named {twice[0]!r}")
    padded = mark != "\t" and f"{mark} " in top[skipped]
    reader = csv.reader(
        itertools.chain(top[skipped + 1 :], lines), delimiter=mark, strict=True, skipinitialspace=padded
    )
    while True:
        place = f"{name}, line {skipped + 2 + reader.line_num}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise UserError(
                f"{place}: {error}. A cell that holds a quote must be in quotes, with its own doubled."
            ) from None
        filled = [cell.strip() for cell in cells]
        if not any(filled) or filled == header:
            continue
        if len(cells) == 1 < len(header) or _SUMMARY.fullmatch(filled[0]):
            log.warning(f"{place}: skipped {mark.join(cells)!r:.60}, which looks like a note or a total")
            continue
        if any(filled[len(header) :]) or len(cells) < len(header) - header.count(""):
            raise UserError(
                f"{place}: has {len(cells)} cells, and the header {len(header)}; quote any cell with {mark!r} in it"
            )
        row = itertools.zip_longest(header, cells, fillvalue="")
        yield place, {column: kind(cell) if cell.strip() else None for column, cell in row if column}


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS), ""), 1):
        if len(line) == ROW_CHARACTERS:
            raise UserError(f"{name}, line {number}: a row has over {ROW_CHARACTERS:,} characters")
        yield line.removeprefix("\ufeff").removesuffix("\x1a")


def _names(line: str, mark: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True), [])
    ]
