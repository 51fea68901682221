"""Reads chats: lists of turns, as OpenAI, TRL and ShareGPT write them."""

from typing import Any, NamedTuple

from stepwiser_jax.data.records import Record
from stepwiser_jax.method.thinking import with_thinking
from stepwiser_jax.runtime.progress import warn_once


class Chat(NamedTuple):
    """The last turn of each side. System turns are left out."""

    question: Any
    reply: Any
    several_turns: bool


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(_role(turn) for turn in value)


def read_chat(record: Record, turns: Any) -> Chat:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise record.error(f"a chat must be a list of turns, each with a role and content, not {turns!r:.60}")
    questions, replies = (
        [content(turn) for turn in turns if _role(turn) in roles]
        for roles in (("user", "human"), ("assistant", "gpt", "model"))
    )
    return Chat([None, *questions][-1], [None, *replies][-1], max(len(questions), len(replies)) > 1)


def content(value: Any) -> Any:
    """The text of a turn, or of one of a server's choices, with any thinking. Anything else comes back as it is."""
    if isinstance(value, dict):
        name = next((name for name in ("content", "value", "text", "message") if name in value), None)
        said = content(value[name]) if name else value
        thinking = value.get("reasoning_content") or (value.get("reasoning") if name == "content" else None)
        return with_thinking(thinking, said or "") if thinking and isinstance(said, str | None) else said
    if isinstance(value, list) and all(
        isinstance(part, dict) and type(part.get("text")) is str for part in value
    ):
        return "".join(part["text"] for part in value)
    return value


def only_text(value: Any) -> Any:
    """A chat, or a list of content parts, without the parts that have no text, such as images."""
    if isinstance(value, dict) and "content" in value:
        return value | {"content": only_text(value["content"])}
    if is_chat(value):
        return list(map(only_text, value))
    if not (isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return value
    if len(kept := [part for part in value if isinstance(part.get("text"), str)]) < len(value):
        warn_once("some messages have parts other than text, such as images, which the judge doesn't see")
    return kept


def _role(turn: Any) -> str:
    return str(turn.get("role", turn.get("from", ""))).lower() if isinstance(turn, dict) else ""
