"""The one training loop. Its caller supplies the batches and what a step does with one."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import grain

from stepwiser_jax.model.checkpoints import Checkpoints
from stepwiser_jax.runtime import hosts, meter
from stepwiser_jax.runtime.errors import Preempted
from stepwiser_jax.runtime.progress import progress
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.training.logs import Metrics, logging_to, speeds
from stepwiser_jax.training.trainer import Trainer

_SHOWN = ("loss", "reward", "judge_score", "steps")


class Validation(NamedTuple):
    every: int
    accuracy: Callable[[], float]
    """Of the trainer's current weights. The step at which it is highest is kept in `best`."""


def own_places(part: int, together: int) -> list[int]:
    """This host's, among the `part` examples of an update."""
    return [start + at for start in hosts.share(range(0, part, together)) for at in range(together)]


def epochs(
    examples: grain.MapDataset, batch: int, steps: int, seed: int, part: int | None = None, together: int = 1
) -> grain.IterDataset:
    """`steps` full batches, read ahead, and shuffled anew for each pass over the examples.

    A host reads its share of each `part` of a batch, and gets those examples by their place in the batch.
    Runs of `together` neighbours are shuffled as one, and go to one host.
    """
    part = part or batch
    places = [start + at for start in range(0, batch, part) for at in own_places(part, together)]
    # A finite count, because Grain's endless repeat overflows its length at a batch of 1.
    passes = -(-steps * batch // len(examples))
    starts = grain.MapDataset.range(0, len(examples), together).shuffle(seed % 2**31).repeat(passes)

    def example(index: int) -> Any:
        return examples[(starts[index // together] + index % together) % len(examples)]

    batches = grain.MapDataset.range(steps).map(
        lambda step: {at: example(step * batch + at) for at in places}
    )
    return batches.to_iter_dataset(grain.ReadOptions(1, 2))


def train(
    trainer: Trainer,
    batches: grain.IterDataset,
    steps: int,
    take_step: Callable[[Any, list[Metrics]], Metrics],
    folder: Folder,
    validation: Validation | None = None,
) -> list[Metrics]:
    """Trains from the checkpoint in `latest`, if any, up to `steps`. Returns the metrics of all steps.

    `take_step` gets a batch and the metrics so far, whose length numbers the step.
    """
    iterator, history = iter(batches), []
    with (
        _sigterm() as terminated,
        closing(Checkpoints(folder.path / "latest", trainer.arch, trainer.tokenizer)) as latest,
        closing(_Best(folder, trainer)) as best,
    ):
        if latest.step is not None:
            trainer.progress = saved = latest.restore(**trainer.progress)
            history = saved["notes"]["metrics"]
            iterator.set_state(saved["notes"]["data"])
        saved_at = time.monotonic()
        with (
            logging_to(folder, history) as log,
            progress(folder.stage, steps, "step", len(history)) as advance,
        ):
            for step in range(len(history) + 1, steps + 1):
                start = meter.read()
                metrics = {"step": step, **take_step(next(iterator), history), **speeds(meter.read(start))}
                if validation and (step % validation.every == 0 or step == steps):
                    metrics["validation_accuracy"] = validation.accuracy()
                    best.offer(step, metrics["validation_accuracy"])
                history.append(metrics)
                overdue = time.monotonic() - saved_at >= 60 * trainer.config.checkpoint_minutes
                votes = hosts.total(save=overdue, stop=terminated.is_set())
                if step == steps or votes["save"] or votes["stop"]:
                    notes = {"metrics": history.copy(), "data": iterator.get_state()}
                    latest.save(step, notes, **{"weights": trainer.weights} | trainer.progress)
                    folder.save_clock()
                    saved_at = time.monotonic()
                if votes["stop"]:
                    break
                log()
                advance(1, **{name: metrics[name] for name in _SHOWN if metrics.get(name) is not None})
    if hosts.total(stop=terminated.is_set())["stop"]:
        raise Preempted(f"{folder.stage} is saved at step {len(history)}; the same command resumes it")
    return history


@contextmanager
def _sigterm() -> Iterator[threading.Event]:
    """Turns SIGTERM into a flag, so that the step under way can finish and be saved."""
    received = threading.Event()
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Best:
    """The checkpoint with the highest validation accuracy; the later one on a tie."""

    def __init__(self, folder: Folder, trainer: Trainer) -> None:
        self._path, self._trainer = folder.path / "best", trainer
        self._checkpoints: Checkpoints | None = None

    def offer(self, step: int, accuracy: float) -> None:
        kept = self._checkpoints = self._checkpoints or Checkpoints(
            self._path, self._trainer.arch, self._trainer.tokenizer
        )
        # A resumed run passes again through steps that it has already offered.
        if kept.step is None or (step > kept.step and accuracy >= kept.restore()["notes"]["accuracy"]):
            kept.save(step, {"accuracy": accuracy}, weights=self._trainer.weights)
            kept.wait()  # Or `latest` could move past a best step that is then lost.

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()
