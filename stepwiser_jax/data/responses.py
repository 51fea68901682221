"""Finds what a model wrote in a row. A `solution` beside it is the data set's own, and is read only without it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stepwiser_jax.data.answers import number_text
from stepwiser_jax.data.chats import content, is_chat, read_chat
from stepwiser_jax.data.fields import CHAT, CUT_OFF, RESPONSE
from stepwiser_jax.data.records import Record, Renames, clean
from stepwiser_jax.method.thinking import END_THINK, with_thinking

_THINKING = "reasoning_content"


class Response(NamedTuple):
    text: str
    steps: list[str] | None = None
    """If the row gives them."""
    truncated: bool = False
    several_turns: bool = False
    fields: Mapping[str, Any] = {}
    """This response's entries in the row's lists, or those of its own object."""


def has_response(row: Record) -> bool:
    return (
        row.has(RESPONSE)
        or row.has(CHAT)
        or any(map(row.listed, ("prompt", "problem")))
        or bool(row.fields.keys() & {"steps", "solution"})
        or bool(_by_writer(row))
    )


def read_responses(row: Record, flat: Record, renames: Renames, gold: bool) -> list[Response]:
    """At least one, which may be empty. With `gold`, the row's `solution` is known not to be a response."""
    named = next((name for name in ("response", "solution") if name in renames), None)
    steps = None if named and "steps" not in renames else _steps(row)
    if steps is not None and not named:
        # Beside labelled steps, a `response` or a `prediction` is some judge's.
        labelled = "steps" in renames or row.fields.keys() & {"label", "labels"}
        if labelled or not row.has(RESPONSE):
            return [Response("\n\n".join(steps), steps, _truncated(row))]
    if name := named or row.name_of(RESPONSE):
        responses = _under(row, name)
        return [responses[0]._replace(steps=steps)] if len(responses) == 1 else responses
    if (name := row.name_of(CHAT)) and is_chat(row.listed(name)) and (said := _under(row, name))[0].text:
        return said
    if writers := _by_writer(row):
        shared = {name: value for name, value in row.fields.items() if name not in writers}
        return [
            _response(Record(shared | own.fields, row.place), name, own.fields[name])._replace(
                fields={"writer": writer, **own.fields}
            )
            for writer, (own, name) in writers.items()
        ]
    return [Response("")] if gold or "solution" not in flat.fields else _under(flat, "solution")


def _by_writer(row: Record) -> dict[str, tuple[Record, str]]:
    """Each model's response may be in an object under its name, as in GSM8K's example solutions. Gives each object
    with the name of its text. With one alone, it could as well be the data set's notes."""
    objects = {
        writer: Record.of(value, row.place) for writer, value in row.fields.items() if isinstance(value, dict)
    }
    found: dict[str, tuple[Record, str]] = {
        writer: (own, name)
        for writer, own in objects.items()
        if (name := next((name for name in ("response", "solution") if name in own.fields), None))
    }
    return found if len(found) > 1 else {}


def _steps(row: Record) -> list[str] | None:
    """TRL's stepwise format has them as `completions`."""
    steps = row.value("completions" if {"completions", "labels"} <= row.fields.keys() else "steps")
    if isinstance(steps, list) and all(isinstance(step, str | None) for step in steps):
        return [clean(step or "") for step in steps] or None
    if steps is not None and not row.has(RESPONSE):
        raise row.error(f'steps must be a JSON list of texts, such as ["a", "b"], not {steps!r:.40}')
    return None


def _under(row: Record, name: str) -> list[Response]:
    entries = row.listed(name)
    if not entries or (is_chat(entries) and not _all_replies(name, entries)):
        return [_response(row, name, row.fields[name] if entries is None else entries or None)]
    lists = {
        each: own
        for each in (name, _THINKING, *CUT_OFF)
        if len(own := row.listed(each) or []) == len(entries)
    }
    shares = ({each: own[at] for each, own in lists.items()} for at in range(len(entries)))
    return [
        _response(Record(row.fields | share, row.place), name, share[name])._replace(fields=share)
        for share in shares
    ]


def _all_replies(name: str, turns: list[Any]) -> bool:
    """Under a plural name, the assistant's turns alone are several responses, and no chat."""
    return (
        name in RESPONSE.names
        and name.endswith("s")
        and all(isinstance(turn, dict) and turn.get("role") == "assistant" for turn in turns)
    )


def _response(row: Record, name: str, value: Any) -> Response:
    truncated = _truncated(row) or (isinstance(value, dict) and _truncated(Record(value, row.place)))
    _, text, several_turns = read_chat(row, value) if is_chat(value) else (None, content(value), False)
    if type(text) in (int, float):
        text = number_text(text)
    text = "" if text is None else Record({name: text}, row.place).text(name)
    if END_THINK not in text and (thinking := row.fields.get(_THINKING)):
        text = clean(with_thinking(thinking, text))
    return Response(text, None, truncated, several_turns)


def _truncated(row: Record) -> bool:
    return row.value("truncated") in (True, 1) or any(
        row.fields.get(name) in ("length", "max_tokens") for name in CUT_OFF
    )
