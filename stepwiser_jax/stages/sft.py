"""Fine-tunes the model to write its reasoning in chunks. The result is the policy, and the judge's start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import grain
from pydantic import PositiveInt

from stepwiser_jax.method.chunks import tag
from stepwiser_jax.method.prompts import judge_prompt, policy_prompt
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.stages.context import Context
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Problem
from stepwiser_jax.training.logs import Metrics
from stepwiser_jax.training.loop import epochs, train
from stepwiser_jax.training.losses import Loss
from stepwiser_jax.training.packing import Batch, Example, pack
from stepwiser_jax.training.programs import TrainerConfig
from stepwiser_jax.training.supervised import supervised_update
from stepwiser_jax.training.trainer import Trainer


class SftConfig(TrainerConfig):
    steps: PositiveInt | None = None
    """Null for one pass over the examples."""
    batch: PositiveInt = 32
    """Packed rows per step."""
    length: PositiveInt = 8192
    """Tokens per packed row. Longer examples are dropped and counted."""


def run(
    config: SftConfig,
    context: Context,
    start: Callable[[Iterable[str]], Model],
    segmented: Folder,
    folder: Folder,
) -> dict[str, Any]:
    """`start` gives the model to tune, from the texts that it would train a new tokenizer on."""
    chats = list(_chats(context, segmented))
    model = start(text for chat in chats for text in chat)
    tokenizer = model.tokenizer
    examples = [
        Example(tokenizer.prompt(user), [*tokenizer.encode(reply), tokenizer.end_id]) for user, reply in chats
    ]
    return tune(config, context, model, examples, folder)


def tune(
    config: SftConfig, context: Context, model: Model, examples: Sequence[Example], folder: Folder
) -> dict[str, Any]:
    longest, stage, seed = (
        min(config.length, model.arch.context),
        folder.stage,
        seed_of(context.seed, folder.stage),
    )
    kept = [example for example in examples if len(example) <= longest]
    if not kept:
        raise UserError(f"every example is longer than {longest} tokens; raise {stage}.length")
    if dropped := len(examples) - len(kept):
        log.warning(
            f"{stage} drops {dropped} of {len(examples)} examples that are longer than {longest} tokens"
        )
    rows = pack(kept, config.length)
    steps = config.steps or -(-len(rows) // config.batch)
    trainer = Trainer(model, context.mesh, config, Loss(), steps, context.precision, seed)

    def take_step(share: dict[int, Batch], _: list[Metrics]) -> Metrics:
        return supervised_update(trainer, list(share.values()))

    batches = epochs(grain.MapDataset.source(rows), config.batch, steps, seed)
    history = train(trainer, batches, steps, take_step, folder)
    return {
        "examples": len(kept),
        "too_long": dropped,
        "steps": steps,
        "epochs": round(steps * config.batch / len(rows), 2),
        "loss": round(fmean(metrics["loss"] for metrics in history[-10:]), 4),
    }


def _chats(context: Context, segmented: Folder) -> Iterator[tuple[str, str]]:
    """(what the user says, what the model should reply)"""
    for row in (row for row in segmented.rows("solutions") if row["chunks"]):
        problem = Problem(row["problem"], row["answer"], "".join(row["chunks"]))
        yield policy_prompt(context.prompts.policy, problem.text), tag(row["chunks"])
        for check in context.task.worked_checks(problem):
            yield judge_prompt(context.prompts.judge, problem.text, check.steps), check.reply
