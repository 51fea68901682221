"""Turns messages into replies, by our sampler or by a server."""

import urllib.parse
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Protocol

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stepwiser_jax.model.handles import Handle
from stepwiser_jax.model.tokenizer import Messages
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.settings import SPEED_ONLY, Settings
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.sampling.requests import Request, Sampling
from stepwiser_jax.sampling.sampler import Sampler

Key = tuple[str | int, ...]


class ChatConfig(Settings):
    model: str
    """The name that the server knows; with no `url`, a Hub id or a folder, which the run's own devices serve."""
    url: Annotated[str | None, SPEED_ONLY] = None
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    key_variable: Annotated[str, SPEED_ONLY] = "STEPWISER_TEACHER_KEY"
    """The environment variable that holds the key, if the server wants one. The key is never stored."""
    concurrency: Annotated[PositiveInt, SPEED_ONLY] = 32
    """Requests at once, from each host."""
    timeout: Annotated[PositiveFloat, SPEED_ONLY] = 600
    """Seconds of silence after which a request is made again."""
    retries: Annotated[NonNegativeInt, SPEED_ONLY] = 8
    """Of a request that times out or finds the server busy."""
    temperature: NonNegativeFloat = 0.7
    """The teacher's."""
    max_tokens: PositiveInt = 8192
    """Of one reply."""

    @pydantic.model_validator(mode="after")
    def _stores_no_secret(self) -> "ChatConfig":
        if self.url:
            parts = urllib.parse.urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("url must start with http:// or https:// and a host")
            if "@" in parts.netloc or parts.query or parts.fragment:
                raise ValueError(
                    f"url is stored, so it may hold no password or query; set {self.key_variable}"
                )
        if not (self.key_variable.isidentifier() and self.key_variable.isupper()):
            raise ValueError(
                "key_variable is the name of an environment variable, in capitals, and not the key"
            )
        return self


class Answer(NamedTuple):
    text: str
    """The reply; or, if the prompt was refused, the reason."""
    fault: Literal["cut_off", "empty", "refused"] | None
    prompt_tokens: int = 0
    reply_tokens: int = 0

    @classmethod
    def of(cls, text: str, cut_off: bool, *tokens: int) -> "Answer":
        return cls(text, "cut_off" if cut_off else None if text.strip() else "empty", *tokens)


class Chat(Protocol):
    def reply(self, chats: Mapping[Key, Messages]) -> list[Answer]:
        """In order. A chat's key decides a local model's random stream."""


def open_chat(config: ChatConfig, model: Handle | None, devices: Devices, seed: int) -> Chat:
    """The server at `config.url`, which is probed now; or else `model`, which all hosts load together."""
    if config.url:
        from stepwiser_jax.sampling.endpoint import Endpoint  # Importing `openai` takes seconds.

        return Endpoint(config).probed()
    if model is None:
        raise ValueError("a chat needs a url or a model")
    # Unless the devices say otherwise, the cache has room for a prompt as long as the reply.
    return LocalChat(config, devices.sampler(devices.load(model), 2 * config.max_tokens), seed)


class LocalChat:
    def __init__(self, config: ChatConfig, sampler: Sampler, seed: int) -> None:
        self._sampler, self._max_tokens = sampler, config.max_tokens
        self._sampling = Sampling(seed_of(seed, "teacher"), config.temperature)

    def reply(self, chats: Mapping[Key, Messages]) -> list[Answer]:
        tokenizer, room = self._sampler.tokenizer, self._sampler.room
        self._sampler.forget()
        ids = {key: tokenizer.chat(messages) for key, messages in chats.items()}
        requests = [
            Request(key, prompt, min(self._max_tokens, room - len(prompt)))
            for key, prompt in ids.items()
            if len(prompt) < room
        ]
        answers = dict.fromkeys(ids, Answer(f"the prompt has {room} tokens or more", "refused"))
        for rollout in self._sampler.stream(requests, self._sampling):
            text = tokenizer.decode(rollout.tokens)
            answers[rollout.id] = Answer.of(
                text, rollout.stop == "length", len(ids[rollout.id]), len(rollout.tokens)
            )
        return list(answers.values())
