"""The `serve` command."""

import asyncio
import functools
import resource
from contextlib import suppress
from typing import Any

from stepwiser_jax.commands.judgments import open_judge
from stepwiser_jax.judging.interface import Decoding
from stepwiser_jax.judging.judge import judge_solutions
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.serving.access import bind, read_key
from stepwiser_jax.serving.formats import Formats
from stepwiser_jax.serving.server import Limits, Server


def serve(
    judge: str,
    host: str,
    port: int,
    queue: int,
    max_request_mb: int,
    by: PathScore,
    unjudged: float | None,
    threshold: float | None,
    temperature: float,
    seed: int,
    votes: int,
    **changes: Any,
) -> None:
    key, decoding = read_key(), Decoding(seed, temperature, votes)
    with bind(host, port, key) as bound:
        _, loaded = open_judge(judge, decoding, **changes)
        _allow_many_connections()
        judge_batch = functools.partial(judge_solutions, loaded, decoding=decoding, threshold=threshold)
        server = Server(judge_batch, Formats(by, unjudged), Limits(queue, max_request_mb * 2**20), key)
        asyncio.run(server.run(bound))


def _allow_many_connections() -> None:
    """OpenRLHF and verl open one for each completion, all at once, and the usual limit is 1024 open files."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS refuses an unlimited one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
