"""Turns stored outcomes into step labels, and picks the judge's examples. It samples nothing."""

from typing import Any

import pyarrow as pa
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from stepwiser_jax.method.labels import Rule, RuleName, agreements, balance
from stepwiser_jax.method.metrics import percent
from stepwiser_jax.method.sequential import Labeller
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.runtime.store import Folder, Row
from stepwiser_jax.stages.annotate import SPLITS, q_of
from stepwiser_jax.tasks.task import Split, Task


class LabelConfig(Settings):
    rule: RuleName = "rel_ratio"
    gamma: PositiveFloat = 0.7
    """For `rel_ratio`."""
    alpha: NonNegativeFloat = 0.8
    """For `rel_effective`."""
    n: PositiveInt = 4
    """For `rel_effective`: the n of best-of-n."""
    stop_at_negative: bool = False
    """Label no chunk after a solution's first negative one."""
    balance: bool = True
    """Down-sample the majority class of the training examples to 50/50. Validation examples always are."""
    flip: bool = False
    """A control: give the judge the opposite of every label."""

    def labeller(self) -> Labeller:
        return Labeller(Rule(self.rule, self.gamma, self.alpha, self.n), self.stop_at_negative)


def run(config: LabelConfig, task: Task, seed: int, annotated: Folder, folder: Folder) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    labeller, agreed = config.labeller(), []
    for split in SPLITS:
        places: list[tuple[int, int]] = []
        labels: list[bool] = []
        solutions = 0
        for name in annotated.names(split):
            rows = [
                _label(labeller, task, row, s)
                for row in annotated.table(name).to_pylist()
                for s in row["solutions"]
            ]
            for number, row in enumerate(rows, start=solutions):
                places += [(number, step) for step in range(len(row["labels"]))]
                labels += row["labels"]
                agreed += [] if row["first_error"] is None else agreements(row["labels"], row["first_error"])
            solutions += len(rows)
            if rows:
                folder.write(f"solutions-{name}", rows)
        balanced = config.balance or split == "validation"
        kept = balance(labels, seed_of(seed, "balance", split)) if balanced else range(len(labels))
        if not kept:
            raise UserError(
                f"all {len(labels)} {split} labels are the same; annotate more, or change label.rule"
            )
        examples = [
            {"solution": places[i][0], "step": places[i][1], "label": labels[i] != config.flip} for i in kept
        ]
        folder.write(f"examples-{split}", examples)
        summary[split] = {
            "labels": len(labels),
            "positive": percent(sum(labels), len(labels)),
            "examples": len(kept),
        }
    return {"agreement": percent(sum(agreed), len(agreed)), **summary}


def _label(labeller: Labeller, task: Task, row: Row, solution: Row) -> Row:
    q = q_of(row, solution)
    labels = labeller.labels(q)
    return {
        "id": row["id"],
        "index": solution["index"],
        "problem": row["problem"],
        "chunks": solution["chunks"],
        "q": [float(estimate.q) if estimate.drawn else None for estimate in q],
        "labels": [label.positive for label in labels],
        "confidence": [label.confidence for label in labels],
        "first_error": task.first_error(row["problem"], solution["chunks"]),
    }


class Examples:
    """The examples of a split as a random-access source: (problem, chunks up to the judged one, label)."""

    def __init__(self, folder: Folder, split: Split) -> None:
        tables = [
            folder.table(name).select(["problem", "chunks"]) for name in folder.names(f"solutions-{split}")
        ]
        self._solutions, self._examples = pa.concat_tables(tables), folder.table(f"examples-{split}")

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> tuple[str, list[str], bool]:
        solution, step, label = (
            self._examples[name][index].as_py() for name in ("solution", "step", "label")
        )
        problem, chunks = (self._solutions[name][solution].as_py() for name in ("problem", "chunks"))
        return problem, chunks[: step + 1], label
