"""Reads the rows that `annotate` writes: their Q values, whether they are enough, and their summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepwiser_jax.method.metrics import percent
from stepwiser_jax.method.sequential import Estimate, Labeller, estimates
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.upgrade import UNCHECKED
from stepwiser_jax.tasks.task import Split

SPLITS: tuple[Split, ...] = ("train", "validation")


def q_of(row: Row, solution: Row) -> list[Estimate]:
    """Q before the first chunk and after each, for a solution in a row that this stage wrote."""
    responses = [status == "correct" for status in row["responses"]]
    outcomes = [[status == "correct" for status in drawn] for drawn in solution["outcomes"]]
    return estimates(responses, outcomes, solution["correct"], row["rollouts"])


@dataclass(frozen=True)
class Budget:
    """What `train_judge` will read."""

    examples: int
    balanced: bool
    by_solution: bool
    """Whether an example is a whole solution, and not a step."""
    min_confidence: float

    def count(self, labeller: Labeller, rows: Sequence[Row]) -> Counter[bool]:
        """The examples of each class. A solution counts for each class that it has a step of."""
        counts: Counter[bool] = Counter()
        for q in (q_of(row, solution) for row in rows for solution in row["solutions"]):
            labels = [
                label.positive for label in labeller.labels(q) if label.confidence >= self.min_confidence
            ]
            counts.update(set(labels) if self.by_solution else labels)
        return counts

    def met_by(self, counts: Counter[bool]) -> bool:
        fewer, more = sorted((counts[True], counts[False]))
        if self.by_solution:  # Balancing keeps every solution that has a step of the rarer class.
            return (fewer if self.balanced else more) >= self.examples
        return fewer + (fewer if self.balanced else more) >= self.examples


def summarise(folder: Folder) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    responses: Counter[str] = Counter()
    rollouts: Counter[str] = Counter()
    unchecked = 0
    for split in SPLITS:
        for row in folder.rows(f"{split}-000"):
            responses.update(row["responses"])
            counts.update(problems=1, too_long=not row["responses"], response_tokens=row["response_tokens"])
            counts.update(kept_problems=0 < row["responses"].count("correct") < len(row["responses"]))
        solutions = counts["solutions"]
        for solution in (solution for row in folder.rows(split) for solution in row["solutions"]):
            rollouts.update(status for drawn in solution["outcomes"] for status in drawn)
            unchecked += solution.get("unchecked", 1)  # A shard of format 1 has no other kind.
            counts.update(
                solutions=1, chunks=len(solution["chunks"]), rollout_tokens=solution["rollout_tokens"]
            )
        if counts["solutions"] == solutions:
            raise UserError(
                f"no {split} problem has both right and wrong responses to label (so far: {dict(responses)}). "
                "Use more problems or responses, fine-tune for longer, or raise annotate.max_tokens."
            )
    if counts["chunks"] < 1.2 * counts["solutions"]:
        log.warning(
            f"{counts['solutions']} solutions have only {counts['chunks']} steps, so most labels are just the final "
            "answer's grade: see annotate.steps, and how the worked solutions are cut"
        )
    everything = responses + rollouts
    for status, advice in (("truncated", "annotate.max_tokens"), ("timed_out", "task.check_seconds")):
        if everything[status] > 0.05 * everything.total():
            log.warning(
                f"{everything[status]} of {everything.total()} samples are {status}, and count as wrong: see {advice}"
            )
    if unchecked:
        log.warning(UNCHECKED)
    return {
        **({"note": UNCHECKED} if unchecked else {}),
        **{name: int(count) for name, count in counts.items()},
        "pass_rate": percent(responses["correct"], responses.total()),
        "responses": dict(responses),
        "rollouts": dict(rollouts),
        "generated_tokens": counts["response_tokens"] + counts["rollout_tokens"],
    }
