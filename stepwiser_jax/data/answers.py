"""Reads a reference answer as text, however it was stored."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from stepwiser_jax.data.records import Record, clean
from stepwiser_jax.data.table_rows import Cell, SemicolonCell, UnsureCell
from stepwiser_jax.method.verdicts import last_box
from stepwiser_jax.runtime.progress import warn_once

MANGLED = "\b"
"""Stands where JSON read the start of a LaTeX command, written with one backslash, as a control character."""

_LONE_BACKSLASH = re.compile(r"\f|\t(?=imes|heta|ext|frac|an\b)|\r(?=ight|ho\b)|\n(?=eq\b)")
_GSM8K_END = re.compile(r"(?:####|\nA:) *(-?\$?[\d,./]{1,100})\s*(?:\nThe answer is.{0,200}\s*)?\Z")
_TYPED_NUMBER = re.compile(r"-?(\d+|\d{1,3}( \d{3})+)([.,]\d+)?", re.ASCII)
_SPREADSHEET_NUMBER = re.compile(r"-?\d{1,30}(\.0+|(\.\d{1,30})?[eE][+-]\d{2,3})|-?inf", re.ASCII)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][+-]\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3}|(\.\d{3})+(,\d+)?)", re.ASCII)
_ACCOUNTING = re.compile(r"\([\d.]+\)|[\d.]+-", re.ASCII)


def answer_text(record: Record, name: str) -> str:
    value = record.fields[name]
    listed = record.value(name) if isinstance(value, str) and value.startswith(('["', "['")) else value
    if isinstance(listed, list) and len(listed) == 1:  # OlympiadBench has such answers between dollars.
        value = re.sub(r"(?<!\\)\$([^$]+)\$", r"\1", listed[0]) if isinstance(listed[0], str) else listed[0]
    if isinstance(value, str):
        value = _from_text(record, value)
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | None):
        raise record.error(f"the answer must be text or a number, not {value!r:.40}")
    return value or "" if isinstance(value, str | None) else number_text(value)


def number_text(value: str | int | float | Decimal) -> str:
    """With no exponent: LaTeX would read 1e-07 as a product with Euler's number."""
    number = Decimal(str(value))
    return re.sub(r"\.0*$", "", f"{number:f}") if number.is_finite() else ""


def split_answer(text: str) -> tuple[str | None, str]:
    """The worked solution that an answer field may hold, and the answer itself."""
    if end := _GSM8K_END.search(text):
        return re.sub("<<[^<\n]*?>>", "", text[: end.start()]).strip(), end[1].replace(",", "")
    if not (box := last_box(text)):
        worked, mark, answer = text.rpartition("####")
        return (worked.strip(), answer.strip()) if mark and "\n" not in answer else (None, text)
    before, after = text[: box.start], text[box.start :].partition("{")[2][len(box.content) + 1 :]
    if "\n" not in text and re.search(r"\d|\\[a-z]", after):  # The box is only a part of the answer.
        return None, before + box.content + after
    return text if before.strip(" $") else None, only_box(text)


def answer_in(solution: str) -> tuple[str | None, str]:
    """A solution without GSM8K's marks, and the answer that it states, if any."""
    return (
        split_answer(solution)
        if not last_box(solution) and _GSM8K_END.search(solution)
        else (solution, only_box(solution))
    )


def only_box(solution: str) -> str:
    """What the solution boxes, unless its boxes differ: then none of them is the whole answer."""
    answers, end = set(), len(solution)
    while box := last_box(solution, end):
        answers.add(box.content.strip())
        end = box.start
    return answers.pop() if len(answers) == 1 else ""


def _from_text(record: Record, stored: str) -> Any:
    text = _LONE_BACKSLASH.sub(MANGLED, clean(stored)).strip()
    # Full-width digits, a typographic minus, no-break spaces between thousands; but not the ² of 10².
    if not text.isascii() and not any(unicodedata.category(each) == "No" for each in text[:100]):
        plain = unicodedata.normalize("NFKC", text[:100]).replace("\u2212", "-")
        text = plain.replace(" ", "") if len(text) < 100 and _TYPED_NUMBER.fullmatch(plain) else text
    if not isinstance(stored, Cell):
        return text
    if _ACCOUNTING.fullmatch(text):
        raise record.error(f"the answer {text!r} may be a negative number; write it as in -3 or 3")
    if isinstance(stored, SemicolonCell | UnsureCell) and _THOUSANDS.fullmatch(text):
        raise record.error(
            f"in the answer {text!r}, the mark may be for thousands or decimals; write it as in 1200 or 1.2, "
            "or separate the columns with commas"
        )
    if isinstance(stored, UnsureCell) and _DECIMAL_COMMA.fullmatch(text):
        raise record.error(f"the answer {text!r} may be a decimal or a list; write it as in 3.5 or 3, 5")
    if isinstance(stored, SemicolonCell) and _DECIMAL_COMMA.fullmatch(text):
        warn_once("in a file with semicolons, an answer such as 3,5 is read as 3.5; write a list as 3, 5")
        text = text.replace(",", ".")
    return Decimal(text) if _SPREADSHEET_NUMBER.fullmatch(text) else text
