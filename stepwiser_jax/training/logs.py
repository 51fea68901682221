"""A trainer's metrics, as JSON Lines and as TensorBoard events."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from stepwiser_jax.runtime import hosts, meter
from stepwiser_jax.runtime.chips import peak_flops
from stepwiser_jax.store.files import is_remote, write_bytes, write_lines, writing
from stepwiser_jax.store.folders import Folder

Metrics = dict[str, Any]

SPEEDS = ("seconds", "tokens_per_second", "mfu")
"""The only metrics that differ between two runs of one config."""

_FLUSH_SECONDS = 30


def speeds(spent: meter.Reading) -> Metrics:
    """Of a step, over all hosts. `mfu` is the share of their peak that went into the model's own arithmetic."""
    total = hosts.total(tokens=spent.tokens, flops=spent.flops, peak=peak_flops(), seconds=spent.seconds)
    seconds = total["seconds"] / hosts.count()
    figures = seconds, total["tokens"] / seconds, total["flops"] / seconds / total["peak"]
    return {name: float(f"{figure:.4g}") for name, figure in zip(SPEEDS, figures, strict=True)}


@contextmanager
def logging_to(folder: Folder, history: list[Metrics]) -> Iterator[Callable[[], None]]:
    """Yields a function to call when `history` has grown. Both logs start anew, so a resumed run repeats no step."""
    if hosts.index() > 0:
        yield lambda: None
        return
    events, logged, flushed_at = folder.path / "tensorboard", 0, time.monotonic()

    def update(flush: bool = False) -> None:
        nonlocal logged, flushed_at
        for metrics in history[logged:]:
            for name in (name for name, value in metrics.items() if name != "step" and value is not None):
                writer.add_scalar(f"{folder.stage}/{name}", metrics[name], metrics["step"])
        logged = len(history)
        if flush or time.monotonic() - flushed_at >= _FLUSH_SECONDS:
            writer.close() if flush else writer.flush()
            write_lines(folder.path / "metrics.jsonl", history)
            for file in Path(local).iterdir() if is_remote(events) else ():  # Object stores can't append.
                write_bytes(events / file.name, file.read_bytes())
            flushed_at = time.monotonic()

    with tempfile.TemporaryDirectory() as local:
        with writing(events):
            for file in events.glob("events.*"):
                file.unlink()
            writer = SummaryWriter(local if is_remote(events) else str(events), max_queue=10_000)
        try:
            yield update
            update(flush=True)
        finally:
            writer.close()
