"""Makes a judge from a model, and finds one wherever it is stored."""

import functools
from collections.abc import Callable

from etils import epath
from jax.sharding import Mesh

from stepwiser_jax.judging.generative import GenerativeJudge
from stepwiser_jax.judging.interface import JudgeConfig, StepJudge
from stepwiser_jax.judging.one_pass import OnePassJudge
from stepwiser_jax.method.prompts import Prompts
from stepwiser_jax.model import huggingface
from stepwiser_jax.model.export import read_notes
from stepwiser_jax.model.model import Model, Precision
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.runtime.runs import find_trained
from stepwiser_jax.runtime.settings import Settings, validate
from stepwiser_jax.runtime.store import read_record
from stepwiser_jax.sampling.sampler import Sampler, SamplerConfig
from stepwiser_jax.training.checkpoints import load_model

CARD = "judge.json"


class Card(Settings):
    """How a judge was trained to be asked. It is stored beside the weights."""

    prompts: Prompts = Prompts()
    judge: JudgeConfig = JudgeConfig()
    precision: Precision = "auto"

    def changed(self, template: str | None, force_verdict: bool, max_tokens: int | None) -> "Card":
        if self.judge.one_pass and (force_verdict or max_tokens is not None):
            raise UserError(f"a {self.judge.kind} judge writes no reply to force or limit")
        values = self.model_dump()
        values["prompts"] |= {} if template is None else {self.judge.template_name: template}
        values["judge"] |= {} if max_tokens is None else {"max_tokens": max_tokens}
        values["judge"]["force_verdict"] |= force_verdict
        return validate(Card, values)


def make_judge(model: Model, mesh: Mesh, card: Card, sampler: SamplerConfig) -> StepJudge:
    config, template = card.judge, card.judge.template(card.prompts)
    if config.one_pass:
        return OnePassJudge(model, mesh, template, config, card.precision, sampler.attention)
    return GenerativeJudge(Sampler(model, mesh, sampler, card.precision), template, config)


def find_judge(source: str) -> tuple[Card, Callable[[Mesh], Model]]:
    """How to ask the judge, and a function that loads it. A model with no card is prompted in the default way."""
    path = epath.Path(source).expanduser()
    # The card is looked for first, so that a folder that was copied out of its run still opens.
    if not (path / CARD).exists() and (trained := find_trained(source, "train_judge")):
        if trained.stage != "train_judge":
            raise UserError(f"{source} holds a policy, not a judge")
        path = trained.path
    if (path / CARD).exists():
        return validate(Card, read_record(path / CARD)), functools.partial(load_model, path / "best")
    folder = huggingface.fetch(*huggingface.split_revision(source))
    return validate(Card, read_notes(folder).get("judge", {})), functools.partial(huggingface.load, folder)


def load_step_judge(
    source: str,
    template: str | None = None,
    force_verdict: bool = False,
    max_tokens: int | None = None,
    mesh: Mesh | None = None,
    sampler: SamplerConfig | None = None,
) -> StepJudge:
    card, load = find_judge(source)
    card, mesh = card.changed(template, force_verdict, max_tokens), mesh or make_mesh(MeshConfig())
    model = load(mesh)
    return make_judge(
        model, mesh, card, sampler or SamplerConfig.holding(min(card.judge.context, model.arch.context))
    )
