"""Reads the examples that `label` picked, as prompts for a judge."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import grain
import numpy as np
import pyarrow as pa

from stepwiser_jax.judging.interface import Key
from stepwiser_jax.judging.one_pass import OnePassJudge
from stepwiser_jax.judging.trainable import TrainableJudge
from stepwiser_jax.method.labels import balance
from stepwiser_jax.method.verdicts import Rating
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Split
from stepwiser_jax.training.packing import Example

_COLUMNS = ["problem", "chunks", "neutral", "confidence"]


class Step(NamedTuple):
    problem: str
    chunks: list[str]
    """Up to the one that is judged."""
    rating: Rating
    confidence: float


class Steps:
    """The examples of a split, as a random-access source. Those of one solution are neighbours."""

    def __init__(self, folder: Folder, split: Split) -> None:
        tables = map(folder.table, folder.names(f"solutions-{split}"))
        chosen = [table.select(_COLUMNS) for table in tables]
        self._solutions = pa.concat_tables(chosen, promote_options="permissive")
        self._examples = folder.table(f"examples-{split}")
        self.solution: np.ndarray = self._examples["solution"].to_numpy()
        """The number of each example's solution."""

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Step:
        step, label = (self._examples[name][index].as_py() for name in ("step", "label"))
        [row] = self._solutions.slice(self.solution[index], 1).to_pylist()
        rating: Rating = "negative" if not label else "neutral" if step in row["neutral"] else "positive"
        return Step(row["problem"], row["chunks"][: step + 1], rating, row["confidence"][step])


class Case(NamedTuple):
    prompt: list[int]
    rating: Rating
    weight: float

    @property
    def label(self) -> bool:
        return self.rating != "negative"


@dataclass
class Cases:
    """Random examples whose prompts have one of the allowed `lengths`. `skipped` counts the others."""

    judge: TrainableJudge
    steps: Steps
    split: Split
    lengths: range
    weighted: bool
    seed: int
    folder: Folder
    skipped: int = 0

    def by_step(self, wanted: int, balanced: bool) -> grain.MapDataset:
        order = self._shuffled(len(self.steps))[:wanted]
        kept = grain.MapDataset.source(self._fitting(order, balanced))
        return kept.map(lambda at: self._case(self.steps[order[at]]))

    def by_solution(self, wanted: int, balanced: bool) -> grain.MapDataset:
        """For a judge that learns all of a solution's steps in one pass."""
        solutions = np.unique(self.steps.solution)
        chosen = solutions[list(self._shuffled(len(solutions))[:wanted])]
        order = np.flatnonzero(np.isin(self.steps.solution, chosen))
        kept = order[self._fitting(grain.MapDataset.source(order.tolist()), balanced)].tolist()
        groups = [list(group) for _, group in itertools.groupby(kept, self.steps.solution.__getitem__)]
        return grain.MapDataset.source(groups).map(
            lambda group: self._whole([self.steps[at] for at in group])
        )

    def _shuffled(self, count: int) -> grain.MapDataset:
        return grain.MapDataset.range(count).shuffle(seed_of(self.seed, self.split) % 2**31)

    def _fitting(self, order: grain.MapDataset, balanced: bool) -> list[int]:
        """Places in `order`."""

        def measure(indices: list[int]) -> list[Row]:
            cases = (self._case(self.steps[index]) for index in indices)
            return [{"tokens": len(case.prompt), "label": case.label} for case in cases]

        self.folder.fill(f"prompts-{self.split}", order, 10_000, measure)
        rows = list(self.folder.rows(f"prompts-{self.split}"))
        kept = [index for index, row in enumerate(rows) if row["tokens"] in self.lengths]
        self.skipped = len(rows) - len(kept)
        if self.skipped:
            log.warning(
                f"train_judge skips {self.skipped} {self.split} examples for the length of their prompts"
            )
            if balanced:  # Late chunks have the long prompts, and are negative more often.
                kept = [kept[index] for index in balance([rows[index]["label"] for index in kept], self.seed)]
        if not kept:
            raise UserError(
                f"too few {self.split} prompts have from {self.lengths.start} to {self.lengths.stop - 1} tokens"
            )
        return kept

    def _case(self, step: Step) -> Case:
        return Case(self.judge.prompt(step.problem, step.chunks), *self._lesson(step))

    def _whole(self, steps: Sequence[Step]) -> Example:
        assert isinstance(self.judge, OnePassJudge)
        taught = {len(step.chunks) - 1: self._lesson(step) for step in steps}
        return self.judge.example(steps[-1].problem, steps[-1].chunks, taught)

    def _lesson(self, step: Step) -> tuple[Rating, float]:
        """To a judge of two classes, a neutral step is positive."""
        rating = "positive" if step.rating == "neutral" and self.judge.config.classes == 2 else step.rating
        return rating, step.confidence if self.weighted else 1.0


def ratings(
    judge: TrainableJudge, cases: dict[int, Case], seed: int = 0, temperature: float = 0
) -> list[tuple[Rating, Rating | None]]:
    """The label's and the judge's, for each of all hosts' `cases`."""
    prompts: dict[Key, list[int]] = {(index,): case.prompt for index, case in cases.items()}
    pairs = zip(cases.values(), judge.reply(prompts, seed, temperature, scores=False), strict=True)
    return list(itertools.chain(*hosts.gather([(case.rating, reply.rating) for case, reply in pairs])))


def step_accuracy(judge: TrainableJudge, cases: dict[int, Case], seed: int, temperature: float) -> float:
    """The mean of the accuracies on each class, in percent, over all hosts' `cases`."""
    hits: dict[str, list[bool]] = {}
    for label, said in ratings(judge, cases, seed, temperature):
        hits.setdefault(label, []).append(said == label)
    return round(100 * fmean(map(fmean, hits.values())), 4)
