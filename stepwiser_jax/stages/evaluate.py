"""Scores the judge, and the model that it started from, at finding a solution's first error."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from stepwiser_jax.data.solutions import Item, read_items
from stepwiser_jax.judging.generative import JudgeConfig
from stepwiser_jax.judging.judge import SHARD, judge_solutions
from stepwiser_jax.judging.scoring import score
from stepwiser_jax.method.chunks import segment
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.runtime.store import Folder, Row
from stepwiser_jax.stages.context import Context
from stepwiser_jax.tasks.task import Task, problem_id


class EvaluateConfig(Settings):
    data: str | None = None
    """ProcessBench: a file, a folder or `hf:Qwen/ProcessBench`. Null uses the task's gold steps."""
    items: PositiveInt | None = None
    """At most this many, evenly spaced; null for all."""
    temperature: NonNegativeFloat = 0.0
    """The judge's."""


def load_items(config: EvaluateConfig, task: Task) -> list[Item]:
    items = read_items(config.data) if config.data else _from_task(task)
    count = min(config.items or len(items), len(items))
    items = [items[index * len(items) // count] for index in range(count)]
    if seen := contaminated(items, task):
        log.warning(f"{seen} of the {count} evaluation items pose a training or validation problem")
    return items


def _from_task(task: Task) -> list[Item]:
    items = []
    for problem in task.splits["test"]:
        steps = [step.strip() for step in segment(problem.solution or "")]
        if steps and (label := task.first_error(problem.text, steps)) is not None:
            correct = task.check(problem.answer, "\n".join(steps)).correct
            items.append(Item(problem.id, problem.text, steps, "test", label, correct))
    if not items:
        raise UserError("this task has no gold steps to evaluate on; set evaluate.data to ProcessBench")
    return items


def contaminated(items: Sequence[Item], task: Task) -> int:
    """How many items pose a training or validation problem."""
    seen = {problem.id for split in ("train", "validation") for problem in task.splits[split]}
    return sum(problem_id(item.problem) in seen for item in items)


def run(
    config: EvaluateConfig,
    items: Sequence[Item],
    asking: JudgeConfig,
    context: Context,
    start: Callable[[], Model],
    trained: Folder,
    folder: Folder,
) -> dict[str, Any]:
    seed = seed_of(context.seed, "evaluate")

    def evaluate(name: str, model: Model) -> dict[str, Any]:
        judge = context.judge(model, asking)

        def predict(shard: list[Item]) -> list[Row]:
            judgments = judge_solutions(judge, shard, seed, config.temperature, stop_at_error=True)
            return [{"id": item.id, **judgment} for item, judgment in zip(shard, judgments, strict=True)]

        folder.fill(name, items, SHARD, predict, judge.sampler.tokens_processed)
        if name == "after" and hosts.index() == 0:
            # Chosen by its label alone, and judged as the `judge` command would.
            shown = next((item for item in items if 0 < item.label < len(item.steps) - 1), items[0])
            truth = {"problem": shown.problem, "chunks": shown.steps, "label": shown.label}
            folder.write("example", [{**judge_solutions(judge, [shown])[0], **truth}])
        rows = list(folder.rows(name))
        too_long = sum(row["status"] == "too_long" for row in rows)
        return score(items, {row["id"]: row["first_error"] for row in rows}, too_long)

    before = evaluate("before", start())
    after = evaluate("after", context.load(trained.path / "best"))
    return {
        "f1_before": before["f1"],
        **after,
        "before": before,
        "contaminated_items": contaminated(items, context.task),
    }
