"""Asks a chat model questions whose answers go in a box, and reads each answer with its rivals' chances."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from stepwiser_jax.judging.interface import Decoding, Key
from stepwiser_jax.method.thinking import END_THINK, THINK, after_thinking
from stepwiser_jax.method.verdicts import BOX, last_box
from stepwiser_jax.runtime.progress import warn_once
from stepwiser_jax.sampling.chat import Answer, Chat, Token
from stepwiser_jax.sampling.requests import Sampling

T = TypeVar("T")

LONGEST = 500_000
"""Characters of a problem with its steps. A server's context isn't known, but no more than this is sent to it."""

_ABOUT_LENGTH = re.compile(r"context|length|tokens|too (long|large)", re.I)
_CONTROL = re.compile(r"<(?=[|\uff5c][^\s<>]{1,60}>|/?(?:s|think|\w+_of_turn|tool_\w+)>)|\[(?=/?INST\])")
"""The start of what the usual models take for a control token. A server would read it as one."""


class Question(NamedTuple, Generic[T]):
    prompt: str
    reminder: str
    """Said if the reply holds no answer."""
    read: Callable[[str], T | None]
    """The answer that is the content of a box."""
    begun: Callable[[str], T | None]
    """The answer that the start of a box's content points to."""


class Heard(NamedTuple, Generic[T]):
    value: T | None
    chances: dict[T | None, float]
    """Of the answers, adding up to 1; None stands for others that are not told apart. Empty if they are unknown."""
    analysis: str
    tokens: int
    forced: bool = False


def ask(chat: Chat, questions: Mapping[Key, Question[T]], decoding: Decoding) -> dict[Key, Heard[T]]:
    """Those that are too long for the model are left out."""
    sampling = Sampling(decoding.seed, decoding.temperature)
    chats = {key: [_turn("user", question.prompt)] for key, question in questions.items()}
    heard: dict[Key, Heard[T]] = {}
    again = {}
    for key, answer in zip(chats, chat.reply(chats, sampling), strict=True):
        if answer.fault != "refused":
            heard[key] = _hear(answer, questions[key])
            if heard[key].value is None:
                said = answer.text.replace(THINK, "").replace(END_THINK, "").strip() or "..."
                reminded = [_turn("assistant", said), _turn("user", questions[key].reminder)]
                again[(*key, "verdict")] = chats[key] + reminded
        elif not _ABOUT_LENGTH.search(answer.text):
            warn_once("the judge refuses some prompts; the reason is given as the step's analysis")
            heard[key] = Heard(None, {}, answer.text, 0)
    if again:
        warn_once("the judge doesn't always end with a verdict, and is then asked for one")
    for (*parts, _), answer in zip(again, chat.reply(again, sampling), strict=True):
        first, second = heard[key := tuple(parts)], _hear(answer, questions[key])
        heard[key] = second._replace(
            analysis=first.analysis, tokens=first.tokens + second.tokens, forced=second.value is not None
        )
    return heard


def _turn(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": _CONTROL.sub(lambda start: f"&#{ord(start[0])};", text)}


def _hear(answer: Answer, question: Question[T]) -> Heard[T]:
    tokens = answer.prompt_tokens + answer.reply_tokens
    box = None if answer.fault else last_box(after_thinking(answer.text))
    if not box or (value := question.read(box.content)) is None:
        return Heard(None, {}, answer.text.strip(), tokens)
    analysis = answer.text.rpartition("\\boxed")[0].strip()
    return Heard(value, _chances(answer.tokens, value, question), analysis, tokens)


def _chances(tokens: Sequence[Token], value: T, question: Question[T]) -> dict[T | None, float]:
    """Follows the tokens in the last box until they point to `value`, and credits each rival on the way."""
    text = "".join(token.text for token in tokens)
    if not (box := last_box(text)) or question.read(box.content) != value:
        return {}
    opening, reached = text.index("{", box.start) + 1, 0.0
    found: dict[T | None, list[float]] = defaultdict(list)
    for token, end in zip(tokens, itertools.accumulate(len(token.text) for token in tokens), strict=True):
        if end < opening:
            continue
        before = text[box.start : end - len(token.text)]
        for rival, logprob in token.rivals:
            other = _points_to(before + rival, question)
            # Most tokenizers have `{-` as one token, and its rival `{` leads to any other number.
            if rival != token.text and (other is not None or (before + rival).endswith(BOX)):
                found[other].append(reached + logprob)
        reached += token.logprob
        if _points_to(before + token.text, question) == value:
            break
    found[value].append(reached)
    peak = max(map(max, found.values()))
    weights = {each: sum(math.exp(logprob - peak) for logprob in own) for each, own in found.items()}
    return {each: weight / sum(weights.values()) for each, weight in weights.items()}


def _points_to(start: str, question: Question[T]) -> T | None:
    """Of the `start` of a box, which may already be closed."""
    return question.begun(start.partition("{")[2].partition("}")[0])
