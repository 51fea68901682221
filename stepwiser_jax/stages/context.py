"""What the stages of a run have in common."""

from dataclasses import dataclass

from etils import epath
from jax.sharding import Mesh

from stepwiser_jax.judging.interface import JudgeConfig, StepJudge
from stepwiser_jax.judging.loading import Card, make_judge
from stepwiser_jax.method.prompts import Prompts
from stepwiser_jax.model.checkpoints import load_model
from stepwiser_jax.model.model import Model, Precision
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.sampling.sampler import Sampler, SamplerConfig
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.tasks.task import Task


@dataclass(frozen=True)
class Context:
    seed: int
    task: Task
    prompts: Prompts
    mesh: Mesh
    precision: Precision
    sampler: SamplerConfig

    def load(self, checkpoint: epath.Path) -> Model:
        return load_model(checkpoint, self.mesh)

    def serve(self, model: Model) -> Sampler:
        return Sampler(model, self.mesh, self.sampler, self.precision)

    def policy(self, model: Model) -> Policy:
        return Policy(self.serve(model), self.prompts.policy)

    def card(self, config: JudgeConfig) -> Card:
        return Card(prompts=self.prompts, judge=config, precision=self.precision)

    def judge(self, model: Model, config: JudgeConfig) -> StepJudge:
        return make_judge(
            model, config, config.template(self.prompts), Devices(self.mesh, self.sampler, self.precision)
        )
