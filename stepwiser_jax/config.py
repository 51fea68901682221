"""The root config."""

from typing import Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stepwiser_jax.data.loading import TaskConfig
from stepwiser_jax.judging.interface import JudgeConfig
from stepwiser_jax.judging.judge import votes_fault
from stepwiser_jax.method.prompts import Prompts
from stepwiser_jax.model.handles import ModelConfig
from stepwiser_jax.runtime.mesh import MeshConfig
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.sampling.sampler import SamplerConfig
from stepwiser_jax.search.policy import PROMPT_ROOM
from stepwiser_jax.stages.annotate import AnnotateConfig
from stepwiser_jax.stages.evaluate import EvaluateConfig
from stepwiser_jax.stages.label import LabelConfig
from stepwiser_jax.stages.objectives import TrainJudgeConfig
from stepwiser_jax.stages.reuse import ReuseConfig
from stepwiser_jax.stages.search import SearchConfig
from stepwiser_jax.stages.segment import SegmentConfig
from stepwiser_jax.stages.select import SelectConfig
from stepwiser_jax.stages.sft import SftConfig
from stepwiser_jax.stages.train_policy import TrainPolicyConfig

Stage = Literal[
    "segment", "sft", "annotate", "label", "train_judge", "evaluate", "search", "select", "train_policy"
]
STAGES: tuple[Stage, ...] = get_args(Stage)


class ProfileConfig(Settings):
    stage: Stage | None = None
    """Capture a JAX profile of this stage on the first host, into `RUN_DIR/profile`."""
    delay: NonNegativeFloat = 300
    """Seconds into the stage, so that compiling is over."""
    seconds: PositiveFloat = 10
    """The profile's length."""


class ForecastConfig(Settings):
    """What `plan` assumes. The lengths and the chunk count are near the paper's; the rest are guesses."""

    problems: PositiveInt = 800_000
    """In the training split."""
    prompt_tokens: PositiveInt = 150
    """The mean length of a problem."""
    response_tokens: PositiveInt = 630
    """Of a solution."""
    chunks: PositiveFloat = 6.5
    """Per solution."""
    reply_tokens: PositiveInt = 400
    """The mean length of a judge's reply."""
    kept_problems: float = Field(0.5, gt=0, le=1)
    """The share that passes the pass-rate filter."""
    balanced_share: float = Field(0.5, gt=0, le=1)
    """Of the chunks, those that become examples."""
    adaptive_share: float = Field(0.6, gt=0, le=1)
    """Of the M rollouts, those that `annotate.adaptive` draws."""
    groups_with_signal: float = Field(0.5, gt=0, le=1)
    """The share of GRPO groups that take a backward pass."""
    teacher_attempts: float = Field(2, ge=1)
    """Until a response's segmentation is valid. Every problem is taken to keep `segment.keep` responses."""
    compute_efficiency: float = Field(0.35, gt=0, le=1)
    """The share of the chip's peak arithmetic that is reached."""
    memory_efficiency: float = Field(0.5, gt=0, le=1)
    """Likewise, of its bandwidth."""


class Config(Settings):
    run_dir: str
    """Where everything is stored."""
    seed: NonNegativeInt = 0
    """Of weights, generated problems, data order and sampling."""
    stages: tuple[Stage, ...] = Field(STAGES[:-2], min_length=1)
    """The stages to run; by default, all but `select` and `train_policy`. They always run in the method's order."""
    model: ModelConfig
    task: TaskConfig
    reuse: ReuseConfig = ReuseConfig()
    prompts: Prompts = Prompts()
    judge: JudgeConfig = JudgeConfig()
    mesh: MeshConfig = MeshConfig()
    sampler: SamplerConfig = SamplerConfig()
    segment: SegmentConfig = SegmentConfig()
    sft: SftConfig = SftConfig()
    annotate: AnnotateConfig = AnnotateConfig()
    label: LabelConfig = LabelConfig()
    train_judge: TrainJudgeConfig = TrainJudgeConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    search: SearchConfig = SearchConfig()
    select: SelectConfig = SelectConfig()
    train_policy: TrainPolicyConfig = TrainPolicyConfig()
    profile: ProfileConfig = ProfileConfig()
    forecast: ForecastConfig = ForecastConfig()

    def computes(self, stage: Stage) -> bool:
        """Whether this run does the stage's work itself."""
        spared = {
            "segment": self.reuse.lender,
            "sft": self.reuse.lender,
            "annotate": self.reuse.annotations,
            **dict.fromkeys(("search", "select", "train_policy")),
        }
        return stage in self.stages and not (stage in spared and (spared[stage] or self.task.steps))

    @pydantic.model_validator(mode="after")
    def _sections_agree(self) -> Self:
        training, label = self.train_judge, self.label
        grpo_keys = training.identity().keys() & {"kl", "resample", "normalisation"}
        faults = {
            "train_judge.rejection_sampling needs judge.kind=generative": (
                training.rejection_sampling and self.judge.one_pass
            ),
            "train_judge.together is for a classifier or a discriminative judge": (
                training.together > 1 and not self.judge.one_pass
            ),
            "train_judge.together must divide train_judge.mini_batch": training.mini_batch
            % training.together,
            f"train_judge.{min(grpo_keys, default='')} is for GRPO, which doesn't train this judge": (
                grpo_keys and not training.uses_grpo(self.judge)
            ),
            "segment.teacher needs a pretrained model.source to draw responses from": (
                self.segment.teacher and self.model.scratch and self.computes("segment")
            ),
            "task.steps has no policy, so of reuse only reuse.judge applies": (
                self.task.steps and (self.reuse.lender or self.reuse.solutions or self.reuse.trained_judge)
            ),
            "task.steps has no policy, so its only stages are label, train_judge and evaluate": (
                self.task.steps
                and ({*STAGES[-2:]} & {*self.stages} or not any(map(self.computes, self.stages)))
            ),
            "label.gold, label.min_confidence and train_judge.weigh_by_confidence don't apply to task.steps": (
                self.task.steps and (label.gold or label.min_confidence or training.weigh_by_confidence)
            ),
        }
        if fault := votes_fault(self.judge, self.evaluate.temperature, self.evaluate.votes):
            raise ValueError(f"evaluate.votes: {fault}")
        if found := [message for message, applies in faults.items() if applies]:
            raise ValueError("; ".join(found))
        return self

    @pydantic.model_validator(mode="after")
    def _cache_holds_a_rollout(self) -> Self:
        lengths = {
            "annotate.max_tokens": self.annotate.max_tokens + PROMPT_ROOM,
            "search.max_tokens": self.search.max_tokens + PROMPT_ROOM,
            "judge.context": self.judge.context,
            "segment.max_tokens": self.segment.max_tokens + PROMPT_ROOM if self.segment.teacher else 0,
            "select.max_tokens": self.select.max_tokens + PROMPT_ROOM if self.computes("select") else 0,
            "train_policy.max_tokens": (
                self.train_policy.max_tokens + self.train_policy.max_prompt_tokens
                if self.computes("train_policy")
                else 0
            ),
        }
        for key, length in lengths.items():
            if length + 2 * self.sampler.page_size > self.sampler.cache_tokens:
                raise ValueError(f"sampler.cache_tokens ({self.sampler.cache_tokens}) is too small for {key}")
        return self
