"""Scores the judge, and the model that it started from, at finding a solution's first error."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from stepwiser_jax.data.predictions import from_judgments, save_predictions
from stepwiser_jax.data.solutions import Item, read_items
from stepwiser_jax.judging.interface import JudgeConfig
from stepwiser_jax.judging.judge import SHARD, judge_solutions
from stepwiser_jax.judging.scoring import score
from stepwiser_jax.method.chunks import segment
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.stages.context import Context
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.rated import RatedSteps
from stepwiser_jax.tasks.task import Task, problem_id

PREDICTIONS = "predictions.jsonl"


class EvaluateConfig(Settings):
    data: str | None = None
    """ProcessBench: a file, a folder or `hf:Qwen/ProcessBench`. Null uses the task's gold steps."""
    items: PositiveInt | None = None
    """At most this many, evenly spaced; null for all."""
    temperature: NonNegativeFloat = 0.0
    """The judge's."""
    votes: PositiveInt = 1
    """Judge each step this many times, and take the majority."""


def load_items(config: EvaluateConfig, task: Task) -> list[Item]:
    items = read_items(config.data) if config.data else list(_from_task(task))
    if not items:
        raise UserError("this task has no gold steps to evaluate on; set evaluate.data to ProcessBench")
    count = min(config.items or len(items), len(items))
    items = [items[index * len(items) // count] for index in range(count)]
    seen = trained_on(task)
    if known := sum(problem_id(item.problem) in seen for item in items):
        log.warning(f"{known} of the {count} evaluation items pose a training or validation problem")
    return items


def _from_task(task: Task) -> Iterator[Item]:
    if isinstance(task, RatedSteps):
        for key, index, rated in task.solutions("test"):
            if rated.whole and rated.first_error is not None:
                yield Item(
                    f"{key}-{index}", rated.problem, list(rated.steps), "test", rated.first_error, None
                )
    for problem in task.splits["test"]:
        steps = [step.strip() for step in segment(problem.solution or "")]
        if steps and (label := task.first_error(problem.text, steps)) is not None:
            correct = task.check(problem.answer, "\n".join(steps)).correct
            yield Item(problem.id, problem.text, steps, problem.subset, label, correct)


def trained_on(task: Task) -> set[str]:
    return {problem.id for split in ("train", "validation") for problem in task.splits[split]}


def run(
    config: EvaluateConfig,
    items: Sequence[Item],
    asking: JudgeConfig,
    context: Context,
    start: Callable[[], Model],
    trained: Folder,
    lent: Sequence[Folder],
    folder: Folder,
) -> dict[str, Any]:
    """`lent` hold solutions that came from another run, whose problems may be others than this one's."""
    seed = seed_of(context.seed, "evaluate")
    seen = trained_on(context.task) | {
        problem_id(row["problem"]) for each in lent for row in each.rows("solutions")
    }

    def evaluate(name: str, model: Model) -> dict[str, Any]:
        judge = context.judge(model, asking)

        def predict(shard: list[Item]) -> list[Row]:
            judgments = judge_solutions(judge, shard, seed, config.temperature, True, config.votes)
            return [{"id": item.id, **judgment} for item, judgment in zip(shard, judgments, strict=True)]

        folder.fill(name, items, SHARD, predict)
        if name == "after" and hosts.index() == 0:
            # Chosen by its label alone, and judged as the `judge` command would.
            shown = next((item for item in items if 0 < item.label < len(item.steps) - 1), items[0])
            truth = {"problem": shown.problem, "chunks": shown.steps, "label": shown.label}
            folder.write(
                "items",
                [
                    {
                        "id": i.id,
                        "subset": i.subset,
                        "problem": i.problem,
                        "chunks": i.steps,
                        "label": i.label,
                    }
                    for i in items
                ],
            )
            folder.write("example", [{**judge_solutions(judge, [shown])[0], **truth}])
        rows = list(folder.rows(name))
        if name == "after":
            hosts.on_first(lambda: save_predictions(folder.path / PREDICTIONS, items, rows))
        return score(items, from_judgments(rows), seen)

    before = evaluate("before", start())
    after = evaluate("after", context.load(trained.path / "best"))
    return {"f1_before": before["f1"], **after, "before": before}
