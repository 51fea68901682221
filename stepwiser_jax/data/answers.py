"""Reads a reference answer as text, however it was stored."""

import re
from decimal import Decimal
from typing import Any

from stepwiser_jax.data.fields import ANSWER
from stepwiser_jax.data.records import Record, clean
from stepwiser_jax.data.table_rows import Cell, SemicolonCell
from stepwiser_jax.method.verdicts import last_box
from stepwiser_jax.runtime.progress import warn_once

_LAST_LINE = re.compile(r"\n(?:####|A:) *(-?\$?[\d,./]+)\s*\Z")
_SPREADSHEET_NUMBER = re.compile(r"-?\d{1,30}(\.0+|(\.\d{1,30})?[eE][+-]\d{1,3})", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][+-]\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}", re.ASCII)


def read_answer(record: Record) -> str:
    """Of a row that must have one. Empty if it is blank."""
    return split_answer(answer_text(record, record.need(ANSWER)))[1]


def answer_text(record: Record, name: str) -> str:
    value = record.fields[name]
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, Cell):
        value = _from_cell(record, value)
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | None):
        raise record.error(f"the answer must be text or a number, not {value!r:.40}")
    if isinstance(value, float | Decimal):  # LaTeX would read 1e-07 as a product with Euler's number.
        number = Decimal(str(value))
        return re.sub(r"\.0*$", "", f"{number:f}") if number.is_finite() else ""
    # A form feed is what JSON makes of the start of a \frac with one backslash. Stripping it would hide that.
    return "" if value is None else clean(str(value)).replace("\f", "\b").strip()


def split_answer(text: str) -> tuple[str | None, str]:
    """The worked solution that an answer field may hold, and the answer itself."""
    if "####" in text and not last_box(text.rpartition("####")[2]):  # GSM8K
        worked, _, answer = text.rpartition("####")
        return re.sub("<<.{0,500}?>>", "", worked).strip(), answer.replace(",", "").strip()
    if box := last_box(text):
        return text if text[: box.start].strip(" $") else None, only_box(text)
    if line := _LAST_LINE.search(text):
        return split_answer(f"{text[: line.start()]}####{line[1]}")
    return None, text


def answer_in(solution: str) -> tuple[str | None, str]:
    """A solution without GSM8K's marks, and the answer that it states, if any."""
    return (
        split_answer(solution)
        if _LAST_LINE.search(solution) and not last_box(solution)
        else (solution, only_box(solution))
    )


def only_box(solution: str) -> str:
    """What the solution boxes, unless its boxes differ: then none of them is the whole answer."""
    answers, end = set(), len(solution)
    while box := last_box(solution, end):
        answers.add(box.content.strip())
        end = box.start
    return answers.pop() if len(answers) == 1 else ""


def _from_cell(record: Record, cell: Cell) -> Any:
    text = cell.strip()
    if isinstance(cell, SemicolonCell) and _DECIMAL_COMMA.fullmatch(text):
        if _THOUSANDS.fullmatch(text):
            raise record.error(
                f"in the answer {text!r}, the comma may mark thousands or decimals; use a point, or no mark"
            )
        warn_once("in a file with semicolons, an answer such as 3,5 is read as 3.5; write a list as 3, 5")
        text = text.replace(",", ".")
    return Decimal(text) if _SPREADSHEET_NUMBER.fullmatch(text) else text
