"""Trains the judge on the labelled steps, and keeps the step that validates best."""

import itertools
from collections.abc import Callable
from typing import Any

from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.interface import JudgeConfig, StepJudge
from stepwiser_jax.judging.judge import SHARD, judge_solutions
from stepwiser_jax.model.checkpoints import load_notes
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.stages.annotate import SPLITS
from stepwiser_jax.stages.cases import Cases, Steps, step_accuracy
from stepwiser_jax.stages.context import Context
from stepwiser_jax.stages.objectives import FineTuning, Grpo, TrainJudgeConfig, collapse, right_replies
from stepwiser_jax.store.files import Row, read_record, write_record
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.store.runs import JUDGE_CARD
from stepwiser_jax.training.loop import Validation, epochs, train
from stepwiser_jax.training.trainer import Trainer

_SHOWN = 256


def run(
    config: TrainJudgeConfig,
    asking: JudgeConfig,
    balanced: bool,
    context: Context,
    start: Callable[[], Model],
    labelled: Folder,
    folder: Folder,
) -> dict[str, Any]:
    if asking.classes == 3 and not labelled.summary["train"].get("neutral"):
        raise UserError(
            "no label is neutral, so judge.classes=3 has nothing to learn it from; see task.steps"
        )
    model, seed = start(), context.seed
    judge, length = context.judge(model, asking), config.row_length(asking, model.arch.context)
    lengths = range(config.min_prompt_tokens, min(config.max_prompt_tokens, judge.longest_prompt) + 1)
    training, validation = (
        Cases(judge, Steps(labelled, split), split, lengths, config.weigh_by_confidence, seed, folder)
        for split in SPLITS
    )
    examples = (training.by_solution if asking.one_pass else training.by_step)(
        config.steps * config.batch, balanced
    )
    if config.rejection_sampling:
        examples = right_replies(config, judge, examples, seed, folder)
    validation_cases = validation.by_step(config.validation_examples, balanced=True)
    held_out = {index: validation_cases[index] for index in hosts.share(range(len(validation_cases)))}

    reference, loss = config.reference(model.weights), config.loss(asking, judge.choices)
    trainer = Trainer(
        model, context.mesh, config, loss, config.updates, context.precision, seed_of(seed, "judge")
    )

    def validate() -> float:
        judge.set_weights(trainer.weights)
        return step_accuracy(judge, held_out, seed_of(seed, "validate"), config.validation_temperature)

    if not hosts.on_first((before := folder.path / "before.json").exists):
        accuracy = validate()
        hosts.on_first(lambda: write_record(before, {"validation_accuracy": accuracy}))
    grpo = config.uses_grpo(asking)
    history = train(
        trainer,
        epochs(
            examples, config.batch, config.steps, seed_of(seed, "epochs"), config.mini_batch, config.together
        ),
        config.steps,
        Grpo(config, judge, trainer, reference, length, seed)
        if grpo
        else FineTuning(config, trainer, length),
        folder,
        Validation(config.validate_every, validate),
    )
    hosts.on_first(lambda: write_record(folder.path / JUDGE_CARD, context.card(asking).model_dump()))
    judge.set_weights(context.load(folder.path / "best").weights)
    _judge_for_reading(judge, min(_SHOWN, config.validation_examples), labelled, folder)
    # Not from the history: steps that were repeated on another mesh may have scored differently.
    best_step, best = load_notes(folder.path / "best")
    return {
        "steps": config.steps,
        "examples": len(examples),
        "skipped_examples": training.skipped,
        "validation_examples": len(validation_cases),
        "validation_accuracy_before": hosts.on_first(lambda: read_record(before)["validation_accuracy"]),
        "validation_accuracy": best["accuracy"],
        "best_step": best_step,
        "collapse": collapse(history) if grpo else None,
    }


def _judge_for_reading(judge: StepJudge, count: int, labelled: Folder, folder: Folder) -> None:
    """Stores the greedy judgments of the first validation solutions, which the report shows beside their labels."""

    def judged(rows: list[Row]) -> list[Row]:
        solutions = [Solution(row["id"], row["problem"], row["chunks"]) for row in rows]
        return [dict(judgment) for judgment in judge_solutions(judge, solutions)]

    folder.fill("judged", list(itertools.islice(labelled.rows("solutions-validation"), count)), SHARD, judged)
