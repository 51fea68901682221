"""Each route's wire format: the solutions in a request, and the reply that their judgments make."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwiser_jax.data.chats import Chat, only_text, read_chat
from stepwiser_jax.data.fields import PROBLEM
from stepwiser_jax.data.records import Record
from stepwiser_jax.data.responses import has_response
from stepwiser_jax.data.shapes import flatten
from stepwiser_jax.data.solutions import Solution, solutions_in
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import warn_once
from stepwiser_jax.serving.reward import reward_of
from stepwiser_jax.serving.transcripts import read_continuation, read_transcript

STEP_END = "<extra_0>"
"""Clients of Qwen's process reward models end each step with it."""

Row = Mapping[str, Any]
"""As `judge` prints it. If its status is `invalid` or `failed`, `error` says why."""


class Invalid(NamedTuple):
    """A row that couldn't be read. It keeps its place among the others."""

    id: Any
    error: str


Entry = Solution | Invalid


class Asked(NamedTuple):
    entries: list[Entry]
    reply: Callable[[list[Row]], Any]
    """Takes a row for each entry."""


@dataclass(frozen=True)
class Formats:
    """Each method reads a request's JSON, and raises `UserError` if it is wrong as a whole."""

    by: PathScore = "min"
    unjudged: float | None = None
    """The reward of a completion that has none."""

    def judge(self, body: Any) -> Asked:
        if isinstance(body, list):
            return Asked([entry for at, row in enumerate(body) for entry in _row(row, at)], list)
        flatten(record := Record.of(body, "the request")).need(PROBLEM)
        if not has_response(record):
            raise record.lacks("steps", "response")
        return Asked([*solutions_in(record, 0, {})], lambda rows: rows if len(rows) > 1 else rows[0])

    def get_reward(self, body: Any) -> Asked:
        """OpenRLHF's. Its `labels` are reference answers, which a judge doesn't see."""
        queries = _listed(_object(body), "query")
        if body.get("prompts") is None:
            entries = _entries(queries, lambda query: _whole(read_transcript(_text(query))))
        elif len(prompts := _listed(body, "prompts")) == len(queries):
            pairs = list(zip(prompts, queries, strict=True))
            entries = _entries(pairs, lambda pair: _whole(read_continuation(*map(_text, pair))))
        else:
            raise UserError(f"there are {len(queries)} queries, and {len(prompts)} prompts")

        def reply(rows: list[Row]) -> Any:
            rewards = list(map(self._reward, entries, rows))
            # OpenRLHF makes a tensor of each log, so they hold only numbers.
            logs = {"judged": [float(row["status"] == "ok") for row in rows]}
            statuses = [_status(row) for row in rows]
            return {"rewards": rewards, "scores": rewards, "extra_logs": logs, "rows": statuses}

        return Asked(entries, reply)

    def classify(self, body: Any) -> Asked:
        """vLLM's, as verl asks it: for a reward model with one output."""
        entries = _inputs(_object(body), _whole)

        def describe(entry: Entry, row: Row) -> Row:
            return {"label": "reward", "probs": [self._reward(entry, row)], "num_classes": 1}

        return _as_vllm("classify", body, entries, describe)

    def pooling(self, body: Any) -> Asked:
        """vLLM's, for a process reward model."""
        if _object(body).get("encoding_format") not in (None, "float"):
            raise UserError("encoding_format must be float")

        def describe(_: Entry, row: Row) -> Row:
            return {"object": "pooling", "data": list(map(_chances, row["steps"]))}

        return _as_vllm("pool", body, _inputs(body, _stepwise), describe)

    def _reward(self, entry: Entry, row: Row) -> float | None:
        if isinstance(entry, Solution) and "error" not in row:
            reward = reward_of(entry, row, self.by)
            if reward is not None:
                return reward
        given = (
            "null, which a trainer may not take; see --unjudged" if self.unjudged is None else self.unjudged
        )
        warn_once(f"a completion wasn't judged ({row['status']}), and such a one's reward is {given}")
        return self.unjudged


def _row(row: Any, at: int) -> list[Entry]:
    key = at
    try:
        key = (record := Record.of(row, f"row {at}")).id(at)
        return [*solutions_in(record, at, {})]
    except UserError as error:
        return [Invalid(key, str(error))]


def _entries(values: Sequence[Any], read: Callable[[Any], dict[str, Any]]) -> list[Entry]:
    """`read` gives a value's fields. These formats' clients may not look past the numbers, so they get an error
    when nothing can be read."""
    entries: list[Entry] = []
    for at, value in enumerate(values):
        try:
            entries += solutions_in(Record(read(value), f"input {at}"), at, {})
        except UserError as error:
            entries.append(Invalid(at, str(error)))
    if entries and len(errors := [each.error for each in entries if isinstance(each, Invalid)]) == len(
        entries
    ):
        raise UserError(errors[0])
    return entries


def _inputs(body: dict[str, Any], cut: Callable[[Chat], dict[str, Any]]) -> list[Entry]:
    if "messages" in body:
        return _entries(
            [body["messages"]], lambda turns: cut(read_chat(Record({}, "messages"), only_text(turns)))
        )
    return _entries(_listed(body, "input"), lambda text: cut(read_transcript(_text(text))))


def _whole(chat: Chat) -> dict[str, Any]:
    fields = {"problem": _text(chat.question or ""), "response": _text(chat.reply or "")}
    return fields | ({"several_turns": True} if chat.several_turns else {})


def _stepwise(chat: Chat) -> dict[str, Any]:
    """A step for each mark, so that the client can count on as many scores."""
    *steps, _ = (fields := _whole(chat))["response"].split(STEP_END)
    return fields | {"steps": steps} if steps else fields


def _as_vllm(kind: str, body: Row, entries: list[Entry], describe: Callable[[Entry, Row], Row]) -> Asked:
    def reply(rows: list[Row]) -> Any:
        return {
            "id": f"{kind}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": str(body.get("model") or "stepwiser"),
            "data": [
                {"index": at, **describe(entry, row), **_status(row)}
                for at, (entry, row) in enumerate(zip(entries, rows, strict=True))
            ],
        }

    return Asked(entries, reply)


def _chances(step: Row) -> list[float | None]:
    """That the step is wrong, and that it is not."""
    if step["verdict"] is None:
        return [None, None]
    score = float(step["verdict"] != "negative") if step["score"] is None else step["score"]
    right = min(1.0, score + step.get("neutral", 0))
    return [1 - right, right]


def _status(row: Row) -> Row:
    return {name: row[name] for name in ("status", "error") if name in row}


def _object(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise UserError(f"the request must be a JSON object, not {type(body).__name__}")
    return body


def _listed(body: dict[str, Any], name: str) -> list[Any]:
    value = Record(body, "the request").pick(name)
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise UserError(f"expected text, not {value!r:.60}")
    return value
