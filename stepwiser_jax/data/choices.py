"""Multiple-choice rows: the problem shows its options, and the answer is a letter."""

import re
from string import ascii_uppercase
from typing import Any

from stepwiser_jax.data.fields import ANSWER, CHOSEN, OPTION_COLUMNS, OPTIONS, PROBLEM
from stepwiser_jax.data.records import Record, clean
from stepwiser_jax.data.table_rows import Cell


def with_options(record: Record) -> dict[str, Any]:
    """The fields to replace; none for a row with no options."""
    if record.fields.keys().isdisjoint(_SIGNS) or not (options := _options(record)):
        return {}
    found: dict[str, Any] = {}
    if (name := record.name_of(PROBLEM)) and isinstance(record.fields[name], str):
        problem = record.text(name).strip()
        listed = (
            options
            if isinstance(options, str)
            else "\n".join(f"({key}) {text}" for key, text in options.items())
        )
        if problem and _bare(listed) not in _bare(problem):
            found[name] = f"{problem}\n{clean(listed)}"
    if name := record.name_of(ANSWER) or next((name for name in CHOSEN if name in record.fields), None):
        found["answer"] = record.fields[name] if isinstance(options, str) else _letter(record, name, options)
    return found


_SIGNS = {*OPTIONS, *(columns[0] for columns in OPTION_COLUMNS)}


def _options(record: Record) -> dict[str, str] | str:
    """Each option's text by its label, or all of them in one text."""
    name = next((name for name in OPTIONS if record.fields.get(name)), None)
    given = (
        record.value(name)
        if name
        else next(filter(None, (_columns(record, each) for each in OPTION_COLUMNS)), [])
    )
    if isinstance(given, str):
        return given.strip() if re.match(r"\W*A\W", given, re.I) else ""
    if (
        isinstance(given, dict)
        and isinstance(given.get("text"), list)
        and isinstance(given.get("label"), list)
    ):
        given = dict(zip(map(str, given["label"]), given["text"], strict=False))  # As in ARC.
    elif isinstance(given, list) and all(
        isinstance(each, dict) and {"label", "text"} <= each.keys() for each in given
    ):
        given = {str(each["label"]): each["text"] for each in given}
    elif isinstance(given, list) and len(given) <= len(ascii_uppercase):
        given = dict(zip(ascii_uppercase, given, strict=False))
    if not isinstance(given, dict) or any(
        len(key) > 1 or isinstance(text, dict | list) for key, text in given.items()
    ):
        return {}  # Such as a server's `choices`, or its `options` for sampling.
    options = {key: str(text).strip() for key, text in given.items() if text is not None}
    labels = [re.match(rf"\(?{re.escape(key)} ?[).:]\s*", text, re.I) for key, text in options.items()]
    if all(labels):
        options = {
            key: text[label.end() :]
            for (key, text), label in zip(options.items(), labels, strict=True)
            if label
        }
    return options if len(options) > 1 else {}


def _columns(record: Record, names: list[str]) -> list[Any]:
    """Two columns named A and B are more likely a problem's operands."""
    fields = record.fields
    return (
        [fields[name] for name in names if name in fields]
        if all(name in fields for name in names[:3])
        else []
    )


def _letter(record: Record, name: str, options: dict[str, str]) -> Any:
    """An answer that names no option stays as it is."""
    answer, labels = record.fields[name], list(options)
    written = str(answer).strip()
    by_text = [label for label, text in options.items() if text == written]
    if letter := next((label for label in labels if written.strip("().").upper() == label.upper()), None):
        return letter
    if not re.fullmatch(r"\d{1,2}(\.0)?", written) or (type(answer) is str and by_text):
        return by_text[0] if by_text and not record.fields.get("solution") else answer
    index = int(float(written))
    by_index = labels[index : index + 1]
    if isinstance(answer, Cell) and by_text and by_index in ([], by_text):
        return by_text[0]
    if not by_index or (by_text not in ([], by_index) and (isinstance(answer, Cell) or _has_numbers(record))):
        raise record.error(
            f"the answer {written} is not clearly the index, from 0, of one of "
            f"{list(options.values())!r:.100}; write the answers as letters"
        )
    return by_index[0]


def _has_numbers(record: Record) -> bool:
    return any(type(each) in (int, float) for name in OPTIONS for each in record.listed(name) or [])


def _bare(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).lower()
