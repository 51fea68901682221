"""The root config."""

from typing import Literal, Self, get_args

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stepwiser_jax.data.problems import TaskConfig
from stepwiser_jax.judging.generative import JudgeConfig
from stepwiser_jax.method.prompts import Prompts
from stepwiser_jax.model.start import ModelConfig
from stepwiser_jax.runtime.mesh import MeshConfig
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.sampling.sampler import SamplerConfig
from stepwiser_jax.stages.annotate import AnnotateConfig
from stepwiser_jax.stages.evaluate import EvaluateConfig
from stepwiser_jax.stages.label import LabelConfig
from stepwiser_jax.stages.reuse import ReuseConfig
from stepwiser_jax.stages.search import SearchConfig
from stepwiser_jax.stages.segment import SegmentConfig
from stepwiser_jax.stages.sft import SftConfig
from stepwiser_jax.stages.train_judge import TrainJudgeConfig

Stage = Literal["segment", "sft", "annotate", "label", "train_judge", "evaluate", "search"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_PROMPT_ROOM = 1024


class ProfileConfig(Settings):
    stage: Stage | None = None
    """Capture a JAX profile of this stage on the first host, into `RUN_DIR/profile`."""
    delay: NonNegativeFloat = 300
    """Seconds into the stage, so that compiling is over."""
    seconds: PositiveFloat = 10


class ForecastConfig(Settings):
    """What `plan` assumes. The lengths and the chunk count are near the paper's; the rest are guesses."""

    problems: PositiveInt = 800_000
    """In the training split."""
    prompt_tokens: PositiveInt = 150
    response_tokens: PositiveInt = 630
    chunks: PositiveFloat = 6.5
    reply_tokens: PositiveInt = 400
    kept_problems: float = Field(0.5, gt=0, le=1)
    """The share that passes the pass-rate filter."""
    balanced_share: float = Field(0.5, gt=0, le=1)
    """Of the chunks, those that become examples."""
    adaptive_share: float = Field(0.6, gt=0, le=1)
    """Of the M rollouts, those that `annotate.adaptive` draws."""
    groups_with_signal: float = Field(0.5, gt=0, le=1)
    compute_efficiency: float = Field(0.35, gt=0, le=1)
    memory_efficiency: float = Field(0.5, gt=0, le=1)
    """The shares of the chip's peak arithmetic and bandwidth that are reached."""


class Config(Settings):
    run_dir: str
    """Where everything is stored."""
    seed: NonNegativeInt = 0
    stages: tuple[Stage, ...] = Field(STAGES, min_length=1)
    """The stages to run. They always run in the method's order."""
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
    profile: ProfileConfig = ProfileConfig()
    forecast: ForecastConfig = ForecastConfig()

    @pydantic.model_validator(mode="after")
    def _cache_holds_a_rollout(self) -> Self:
        lengths = {
            "annotate.max_tokens": self.annotate.max_tokens + _PROMPT_ROOM,
            "search.max_tokens": self.search.max_tokens + _PROMPT_ROOM,
            "judge.context": self.judge.context,
        }
        for key, length in lengths.items():
            if length + 2 * self.sampler.page_size > self.sampler.cache_tokens:
                raise ValueError(f"sampler.cache_tokens ({self.sampler.cache_tokens}) is too small for {key}")
        return self
