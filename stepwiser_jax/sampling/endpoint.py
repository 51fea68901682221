"""A client for the chat completions of an OpenAI-compatible server."""

import os
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import requests
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from urllib3 import Retry

from stepwiser_jax.data.records import clean
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.settings import SPEED_ONLY, Settings

_BUSY = (408, 409, 425, 429, 500, 502, 503, 504, 529)
_REFUSED = (400, 413, 422)
"""Of one prompt, most often for its length."""
_BACKOFF_SECONDS = 1.0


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


class Endpoint:
    def __init__(self, config: ChatConfig) -> None:
        self._config, self._url = config, f"{(config.url or '').rstrip('/')}/chat/completions"
        self._key = os.environ.get(config.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{config.key_variable} holds a character that no key has")
        retry = Retry(
            config.retries,
            allowed_methods=None,
            status_forcelist=_BUSY,
            backoff_factor=_BACKOFF_SECONDS,
            backoff_jitter=_BACKOFF_SECONDS,
            raise_on_status=False,
        )
        self._session = requests.Session()
        self._session.mount(self._url, requests.adapters.HTTPAdapter(1, config.concurrency, retry))
        self._session.auth = self._authorise

    def ask(self, prompts: Sequence[str]) -> list[Answer]:
        """In order. Raises if the server stays unreachable or busy, or rejects the key or the model."""
        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            return list(pool.map(self._ask, prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, prompt: str) -> Answer:
        body = self._config.model_dump(include={"model", "temperature", "max_tokens"})
        body["messages"] = [{"role": "user", "content": prompt}]
        try:
            reply = self._session.post(
                self._url, json=body, timeout=self._config.timeout, allow_redirects=False
            )
        except requests.exceptions.ChunkedEncodingError:  # The connection broke in the middle of the reply.
            return Answer("", "cut_off")
        except requests.RequestException as error:
            raise self._failure(f"gave no reply ({error})") from None
        if reply.status_code in _REFUSED:
            return Answer(self._safe(reply.text), "refused")
        if reply.status_code != 200:
            advice = (
                f" Check the key in {self._config.key_variable}." if reply.status_code in (401, 403) else ""
            )
            raise self._failure(f"answered with status {reply.status_code}: {self._safe(reply.text)}{advice}")
        return _read(reply)

    def _authorise(self, request: Any) -> Any:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _failure(self, what: str) -> UserError:
        return UserError(
            f"the teacher at {self._url} {what}\nFinished shards are kept; the same command resumes. "
            "segment.teacher=null does without one, as the first release did."
        )

    def _safe(self, text: str) -> str:
        """Some servers quote the key that they reject."""
        return repr((text.replace(self._key, "[the key]") if self._key else text)[:300])


def _read(reply: requests.Response) -> Answer:
    try:
        body = reply.json()
        choice, usage = body["choices"][0], body.get("usage") or {}
        text = clean(choice["message"]["content"] or "")
        tokens = [int(usage.get(f"{part}_tokens") or 0) for part in ("prompt", "completion")]
    except (ValueError, LookupError, TypeError, AttributeError):
        return Answer("", "empty")
    return Answer.of(text, choice.get("finish_reason") == "length", *tokens)
