"""Trains the judge with GRPO: a reply earns 1 if its verdict is the chunk's label, and otherwise 0."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any, NamedTuple, Self

import grain
import jax
import numpy as np
import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stepwiser_jax.judging.generative import CLOSING_TOKENS, GenerativeJudge, JudgeConfig, Key
from stepwiser_jax.judging.judge import CARD, Card
from stepwiser_jax.method.labels import balance
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import SPEED_ONLY
from stepwiser_jax.runtime.store import Folder, Row, read_record, write_record
from stepwiser_jax.stages.context import Context
from stepwiser_jax.stages.label import Examples
from stepwiser_jax.tasks.task import Split
from stepwiser_jax.training.checkpoints import load_notes
from stepwiser_jax.training.grpo import grpo_step
from stepwiser_jax.training.loop import Metrics, Validation, epochs, train
from stepwiser_jax.training.losses import GrpoLoss
from stepwiser_jax.training.programs import TrainerConfig
from stepwiser_jax.training.trainer import Trainer

_COLLAPSE_WINDOW = 10


class TrainJudgeConfig(TrainerConfig):
    learning_rate: PositiveFloat = 1e-6
    steps: PositiveInt = 800
    batch: PositiveInt = 1024
    """Prompts per step."""
    mini_batch: PositiveInt = 256
    """Prompts per update."""
    group: int = Field(4, ge=2)
    """Replies per prompt."""
    temperature: PositiveFloat = 1.0
    clip_low: float = Field(0.2, gt=0, lt=1)
    clip_high: PositiveFloat = 0.28
    ratio_cap: float = Field(3.0, gt=1)
    """The cap on the ratio where the advantage is negative."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL term to the starting model, which is in memory only if this isn't 0."""
    min_prompt_tokens: NonNegativeInt = 0
    max_prompt_tokens: PositiveInt = 3096
    """Examples with shorter or longer prompts are skipped and counted."""
    length: Annotated[PositiveInt | None, SPEED_ONLY] = None
    """Tokens per packed row; never fewer than the longest prompt and reply."""
    validation_temperature: NonNegativeFloat = 0.0
    validate_every: PositiveInt = 20
    validation_examples: int = Field(1024, ge=2)

    @pydantic.model_validator(mode="after")
    def _mini_batches_divide(self) -> Self:
        if self.batch % self.mini_batch:
            raise ValueError(f"mini_batch ({self.mini_batch}) must divide batch ({self.batch})")
        return self

    def loss(self, choices: tuple[int, ...]) -> GrpoLoss:
        return GrpoLoss(self.temperature, choices, self.clip_low, self.clip_high, self.ratio_cap, self.kl)

    def row_length(self, asking: JudgeConfig, context: int) -> int:
        longest = min(self.max_prompt_tokens, asking.longest_prompt(context))
        return max(self.length or 0, longest + asking.max_tokens + CLOSING_TOKENS)


class Case(NamedTuple):
    prompt: list[int]
    label: bool


def run(
    config: TrainJudgeConfig,
    asking: JudgeConfig,
    balanced: bool,
    context: Context,
    start: Callable[[], Model],
    labelled: Folder,
    folder: Folder,
) -> dict[str, Any]:
    model = start()
    judge = context.judge(model, asking)
    reference = jax.tree.map(lambda weight: weight.copy(), model.weights) if config.kl else None
    loss = config.loss(judge.choices)
    updates = config.steps * config.batch // config.mini_batch
    trainer = Trainer(
        model, context.mesh, config, loss, updates, context.precision, seed_of(context.seed, "judge")
    )
    longest = min(config.max_prompt_tokens, judge.longest_prompt)
    length = config.row_length(asking, model.arch.context)
    source = _Cases(judge, range(config.min_prompt_tokens, longest + 1), context.seed, labelled, folder)
    cases, skipped = source.choose("train", config.steps * config.batch, balanced)
    validation_cases = source.choose("validation", config.validation_examples, balanced=True)[0]
    held_out = {index: validation_cases[index] for index in hosts.share(range(len(validation_cases)))}

    def take_step(batch: dict[int, Case], history: list[Metrics]) -> Metrics:
        judge.sampler.set_weights(trainer.weights)
        prompts: dict[Key, list[int]] = {
            (index, member): case.prompt for index, case in batch.items() for member in range(config.group)
        }
        replies = judge.reply(
            prompts, seed_of(context.seed, "grpo", len(history)), config.temperature, scores=False
        )
        groups = [replies[start : start + config.group] for start in range(0, len(replies), config.group)]
        rewards = np.array(
            [
                [reply.verdict == case.label for reply in group]
                for case, group in zip(batch.values(), groups, strict=True)
            ],
            float,
        )
        examples = [[reply.example for reply in group] for group in groups]
        metrics = grpo_step(
            trainer, examples, rewards, len(hosts.share(range(config.mini_batch))), length, reference
        )
        sums = hosts.total(
            positive_verdicts=sum(reply.verdict is True for reply in replies),
            positive_labels=config.group * sum(case.label for case in batch.values()),
            unparsable=sum(reply.verdict is None for reply in replies),
            reply_tokens=sum(len(reply.example.response) for reply in replies),
        )
        metrics |= {name: value / (config.batch * config.group) for name, value in sums.items()}
        if (symptom := collapse([*history, metrics])) and not collapse(history):
            log.warning(f"the judge is collapsing at step {len(history) + 1}: {symptom}")
        return metrics

    def validate() -> float:
        judge.sampler.set_weights(trainer.weights)
        return step_accuracy(
            judge, held_out, seed_of(context.seed, "validate"), config.validation_temperature
        )

    if not hosts.on_first((before := folder.path / "before.json").exists):
        accuracy = validate()
        hosts.on_first(lambda: write_record(before, {"validation_accuracy": accuracy}))
    history = train(
        trainer,
        epochs(cases, config.batch, config.steps, seed_of(context.seed, "epochs"), config.mini_batch),
        config.steps,
        take_step,
        folder,
        lambda: judge.sampler.tokens_processed() + trainer.tokens_processed,
        Validation(config.validate_every, validate),
    )
    card = Card(prompts=context.prompts, judge=asking, precision=context.precision)
    hosts.on_first(lambda: write_record(folder.path / CARD, card.model_dump()))
    # Not from the history: steps that were repeated on another mesh may have scored differently.
    best_step, best = load_notes(folder.path / "best")
    return {
        "steps": config.steps,
        "examples": len(cases),
        "skipped_examples": skipped,
        "validation_examples": len(validation_cases),
        "validation_accuracy_before": hosts.on_first(lambda: read_record(before)["validation_accuracy"]),
        "validation_accuracy": best["accuracy"],
        "best_step": best_step,
        "collapse": collapse(history),
    }


@dataclass
class _Cases:
    judge: GenerativeJudge
    lengths: range
    seed: int
    labelled: Folder
    folder: Folder

    def choose(self, split: Split, wanted: int, balanced: bool) -> tuple[grain.MapDataset, int]:
        """Up to `wanted` random examples whose prompts have an allowed length, and how many were skipped."""
        source = grain.MapDataset.source(Examples(self.labelled, split))
        shuffled = source.shuffle(seed_of(self.seed, split) % 2**31)[:wanted]
        cases = shuffled.map(lambda example: Case(self.judge.prompt(*example[:2]), example[2]))

        def measure(indices: list[int]) -> list[Row]:
            return [
                {"tokens": len(case.prompt), "label": case.label} for case in map(cases.__getitem__, indices)
            ]

        self.folder.fill(f"prompts-{split}", range(len(cases)), 10_000, measure)
        rows = list(self.folder.rows(f"prompts-{split}"))
        kept = [index for index, row in enumerate(rows) if row["tokens"] in self.lengths]
        if skipped := len(rows) - len(kept):
            log.warning(f"train_judge skips {skipped} {split} examples for the length of their prompts")
            if balanced:  # Late chunks have the long prompts, and are negative more often.
                kept = [kept[index] for index in balance([rows[index]["label"] for index in kept], self.seed)]
        if not kept:
            raise UserError(
                f"too few {split} prompts have from {self.lengths.start} to {self.lengths.stop - 1} tokens"
            )
        return grain.MapDataset.source(kept).map(cases.__getitem__), skipped


def step_accuracy(judge: GenerativeJudge, cases: dict[int, Case], seed: int, temperature: float) -> float:
    """The mean of the accuracies on positive and on negative labels, in percent, over all hosts' `cases`."""
    prompts: dict[Key, list[int]] = {(index,): case.prompt for index, case in cases.items()}
    pairs = zip(cases.values(), judge.reply(prompts, seed, temperature, scores=False), strict=True)
    hits: dict[bool, list[bool]] = {}
    for share in hosts.gather([(case.label, reply.verdict == case.label) for case, reply in pairs]):
        for label, hit in share:
            hits.setdefault(label, []).append(hit)
    return round(100 * fmean(map(fmean, hits.values())), 4)


def collapse(history: Sequence[Metrics]) -> str | None:
    """What has gone wrong over the latest steps, if anything."""
    if len(recent := history[-_COLLAPSE_WINDOW:]) < _COLLAPSE_WINDOW:
        return None
    positive, unparsable, no_signal, reward = (
        fmean(metrics[name] for metrics in recent)
        for name in ("positive_verdicts", "unparsable", "no_signal", "reward")
    )
    if unparsable > 0.9:
        return f"{unparsable:.0%} of its replies have no verdict; try judge.force_verdict=true"
    if not 0.05 <= (share := positive / (1 - unparsable)) <= 0.95:
        return f"{share:.0%} of its verdicts are positive; check label.balance, or lower the learning rate"
    if no_signal > 0.95 and reward < 0.7:
        return f"{no_signal:.0%} of groups give no signal while the reward is {reward:.2f}; raise clip_high"
    return None
