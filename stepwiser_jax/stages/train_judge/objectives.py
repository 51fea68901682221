"""What a step of `train_judge` does: GRPO, or fine-tuning on given targets."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean

import grain
import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from stepwiser_jax.judging.interface import Key
from stepwiser_jax.judging.trainable import CLOSING_TOKENS, JudgeConfig, TokenReply, TrainableJudge
from stepwiser_jax.method.labels import balance
from stepwiser_jax.model.architecture import Weights
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.stages.train_judge.cases import Case
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.training.grpo import GrpoConfig, grpo_step
from stepwiser_jax.training.logs import Metrics
from stepwiser_jax.training.loop import own_places
from stepwiser_jax.training.losses import Loss, WeightedLoss
from stepwiser_jax.training.packing import Example, pack
from stepwiser_jax.training.supervised import supervised_update
from stepwiser_jax.training.trainer import Trainer

_COLLAPSE_WINDOW = 10
_REPLY_SHARD = 1024


class TrainJudgeConfig(GrpoConfig):
    rejection_sampling: bool = False
    """Fine-tune a generative judge on its own right replies, in place of GRPO."""
    resample: NonNegativeInt = 0
    """Draw a group again, at most this many times, while its rewards are all equal."""
    weigh_by_confidence: bool = False
    """Scale each example's loss by its label's confidence."""
    together: PositiveInt = 1
    """For a judge that reads a solution in one pass: shuffle the solutions in runs of this many, which must divide
    `mini_batch`. Those of one problem then meet, and their common start is computed once in a packed row."""
    min_prompt_tokens: NonNegativeInt = 0
    """Examples with shorter prompts are skipped and counted, and the rest balanced again."""
    max_prompt_tokens: PositiveInt = 3096
    """Likewise, with longer ones."""
    validation_temperature: NonNegativeFloat = 0.0
    """The judge's, in validation."""
    validate_every: PositiveInt = 20
    """In steps."""
    validation_examples: int = Field(1024, ge=2)
    """The most that are used."""

    def uses_grpo(self, judge: JudgeConfig) -> bool:
        return not (judge.one_pass or self.rejection_sampling)

    def loss(self, judge: JudgeConfig, choices: tuple[int, ...]) -> Loss:
        if not self.uses_grpo(judge):
            return WeightedLoss(choices=choices if judge.force_verdict and not judge.one_pass else ())
        return self.clipped_loss(choices)

    def row_length(self, judge: JudgeConfig, context: int) -> int:
        longest = min(self.max_prompt_tokens, judge.longest_prompt(context))
        return max(self.length or 0, longest + (0 if judge.one_pass else judge.reply_tokens + CLOSING_TOKENS))


@dataclass
class Grpo:
    """A reply earns 1 if its verdict is the label, and otherwise 0. With no analysis, a malformed one earns -1."""

    config: TrainJudgeConfig
    judge: TrainableJudge
    trainer: Trainer
    reference: Weights | None
    length: int
    seed: int

    def __call__(self, batch: dict[int, Case], history: list[Metrics]) -> Metrics:
        config, step = self.config, len(history)
        self.judge.set_weights(self.trainer.weights)
        groups = draw_groups(config, self.judge, batch, seed_of(self.seed, "grpo", step))
        figures = self._describe(batch, groups)  # Before resampling, which would bias them.
        for turn in range(config.resample):
            dull = {at: case for at, case in batch.items() if len(set(self._rewards(case, groups[at]))) == 1}
            groups |= draw_groups(config, self.judge, dull, seed_of(self.seed, "grpo", step, turn))
        metrics = grpo_step(
            self.trainer,
            [[reply.example for reply in group] for group in groups.values()],
            np.array([self._rewards(case, groups[at]) for at, case in batch.items()]),
            len(hosts.share(range(config.mini_batch))),
            self.length,
            self.reference,
            [case.weight for case in batch.values()],
            self.judge.config.reply_tokens if config.normalisation == "dr_grpo" else None,
        )
        metrics |= figures
        if config.resample and metrics["no_signal"] and not any(past["no_signal"] for past in history):
            log.warning(
                f"at step {step + 1}, {metrics['no_signal']:.0%} of groups still give no signal after "
                f"{config.resample} more draws, and are left so. metrics.jsonl has the share at later steps."
            )
        if (symptom := collapse([*history, metrics])) and not collapse(history):
            log.warning(f"the judge is collapsing at step {step + 1}: {symptom}")
        return metrics

    def _rewards(self, case: Case, group: Sequence[TokenReply]) -> list[float]:
        malformed = 0.0 if self.judge.config.analysis else -1.0
        return [malformed if reply.verdict is None else float(reply.verdict == case.label) for reply in group]

    def _describe(self, batch: dict[int, Case], groups: dict[int, list[TokenReply]]) -> Metrics:
        replies = [reply for group in groups.values() for reply in group]
        sums = hosts.total(
            reward=sum(sum(self._rewards(case, groups[at])) for at, case in batch.items()),
            positive_verdicts=sum(reply.verdict is True for reply in replies),
            positive_labels=self.config.group * sum(case.label for case in batch.values()),
            unparsable=sum(reply.verdict is None for reply in replies),
            reply_tokens=sum(len(reply.example.response) for reply in replies),
        )
        return {name: value / (self.config.batch * self.config.group) for name, value in sums.items()}


@dataclass
class FineTuning:
    config: TrainJudgeConfig
    trainer: Trainer
    length: int

    def __call__(self, batch: dict[int, Example], _: list[Metrics]) -> Metrics:
        examples, size = list(batch.values()), len(own_places(self.config.mini_batch, self.config.together))
        parts = (examples[start : start + size] for start in range(0, len(examples), size))
        updates = [supervised_update(self.trainer, pack(part, self.length)) for part in parts]
        return {name: fmean(update[name] for update in updates) for name in updates[0]}


def draw_groups(
    config: TrainJudgeConfig, judge: TrainableJudge, cases: dict[int, Case], seed: int
) -> dict[int, list[TokenReply]]:
    prompts: dict[Key, list[int]] = {
        (at, member): case.prompt for at, case in cases.items() for member in range(config.group)
    }
    replies = iter(judge.reply(prompts, seed, config.temperature, scores=False))
    return {at: [next(replies) for _ in range(config.group)] for at in cases}


def right_replies(
    config: TrainJudgeConfig,
    judge: TrainableJudge,
    cases: grain.MapDataset,
    balanced: bool,
    seed: int,
    folder: Folder,
) -> grain.MapDataset:
    """Rejection sampling: of the starting model's replies to each prompt, the first with the right verdict.

    A model is right more often on the class that it favours, so what is kept is balanced again.
    """

    def draw(places: list[int]) -> list[Row]:
        judge.forget()
        asked, rows = {at: cases[at] for at in places}, []
        for at, group in draw_groups(config, judge, asked, seed_of(seed, "rejection")).items():
            for reply in [reply for reply in group if reply.verdict == asked[at].label][:1]:
                example = replace(reply.example, prompt=[], sampled_logprobs=0.0, advantage=asked[at].weight)
                rows.append({"case": at, **asdict(example)})
        return rows

    folder.fill("replies", range(len(cases)), _REPLY_SHARD, draw)
    kept = [(row.pop("case"), row) for row in folder.rows("replies")]
    if balanced:
        kept = [kept[at] for at in balance([cases[at].label for at, _ in kept], seed)]
    if not kept:
        raise UserError(
            "the starting model gave no right verdict to fine-tune on, for one class or both; "
            "try judge.force_verdict=true, or a higher train_judge.group or train_judge.temperature"
        )
    return grain.MapDataset.source(kept).map(
        lambda each: Example(**each[1] | {"prompt": cases[each[0]].prompt})
    )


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
