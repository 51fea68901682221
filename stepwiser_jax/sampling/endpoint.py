"""A chat with an OpenAI-compatible server."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import openai

from stepwiser_jax.data.records import clean
from stepwiser_jax.model.tokenizer import Messages
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.sampling.chat import Answer, ChatConfig, Key

_REFUSED = (400, 413, 422)
"""Of one prompt, most often for its length."""
_HEADERS = ("host", "accept", "accept-encoding", "content-length", "content-type", "user-agent")


class Endpoint:
    def __init__(self, config: ChatConfig) -> None:
        self._config, self._key = config, os.environ.get(config.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{config.key_variable} holds a character that no key has")
        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._authorise]})
        self._client = openai.OpenAI(
            base_url=config.url, api_key="unused", timeout=config.timeout, http_client=http
        )

    def probed(self) -> Self:
        """Asks once, so that a wrong address, key or name shows before hours of sampling."""
        answer = self._ask([{"role": "user", "content": "Say OK."}], min(self._config.retries, 3))
        if answer.fault == "refused":
            raise self._failure(f"refuses even a short prompt: {answer.text}")
        return self

    def reply(self, chats: Mapping[Key, Messages]) -> list[Answer]:
        """Raises if the server stays unreachable or busy, or rejects the key or the model."""
        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            return list(pool.map(lambda messages: self._ask(messages, self._config.retries), chats.values()))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, messages: Messages, retries: int) -> Answer:
        body = self._config.model_dump(include={"model", "temperature", "max_tokens"})
        body["messages"] = messages
        try:
            return _read(
                self._client.post(
                    "/chat/completions", cast_to=bytes, body=body, options={"max_retries": retries}
                )
            )
        except openai.APIConnectionError as error:
            raise self._failure(f"gave no reply ({error.__cause__ or error})") from None
        except openai.APIStatusError as error:
            status, text = error.status_code, self._safe(error.response.text)
            if status in _REFUSED:
                return Answer(text, "refused")
            advice = f" Check the key in {self._config.key_variable}." if status in (401, 403) else ""
            raise self._failure(f"answered with status {status}: {text}{advice}") from None

    def _authorise(self, request: Any) -> None:
        """The library fills headers from OPENAI_* variables, whatever the URL. Only our own key may leave."""
        for name in set(request.headers).difference(_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _failure(self, what: str) -> UserError:
        return UserError(f"the server at {self._config.url} {what}")

    def _safe(self, text: str) -> str:
        """Some servers quote the key that they reject."""
        return repr((text.replace(self._key, "[the key]") if self._key else text)[:300])


def _read(reply: bytes) -> Answer:
    try:
        body = json.loads(reply)
        choice, usage = body["choices"][0], body.get("usage") or {}
        text = clean(choice["message"]["content"] or "")
        tokens = [int(usage.get(f"{part}_tokens") or 0) for part in ("prompt", "completion")]
    except (ValueError, LookupError, TypeError, AttributeError):
        return Answer("", "empty")
    return Answer.of(text, choice.get("finish_reason") == "length", *tokens)
