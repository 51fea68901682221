"""The policy: a sampler and the prompt that asks it to solve a problem."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwiser_jax.method.chunks import Chunk, find_chunks, untag
from stepwiser_jax.method.prompts import Prompts, policy_prompt
from stepwiser_jax.model import huggingface
from stepwiser_jax.model.export import read_notes
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.runtime.runs import checkpoint_of, find_trained
from stepwiser_jax.runtime.settings import validate
from stepwiser_jax.runtime.store import Folder
from stepwiser_jax.sampling.sampler import Sampler, SamplerConfig
from stepwiser_jax.training.checkpoints import load_model

PROMPT_ROOM = 1024
"""Tokens that a cache is sized to hold beside a response."""


@dataclass(frozen=True)
class Policy:
    sampler: Sampler
    template: str

    def prompt(self, problem: str) -> list[int]:
        return self.sampler.tokenizer.prompt(policy_prompt(self.template, problem))

    def room(self, prompt: Sequence[int], max_tokens: int) -> int:
        """How long a response can be."""
        return min(max_tokens, self.sampler.arch.context - len(prompt))

    def fits(self, problem: str) -> bool:
        return self.room(self.prompt(problem), 1) > 0

    def chunks(self, response: Sequence[int]) -> list[Chunk]:
        return find_chunks(self.sampler.tokenizer.pieces(response))

    def text(self, response: Sequence[int]) -> str:
        """Without the chunk tags, for the answer checker."""
        return untag(self.sampler.tokenizer.decode(response))


def template_of(trained: Folder) -> str:
    """The prompt that the policy in a stage's folder was trained on."""
    return trained.inputs["prompts"][0]


def load_policy(source: str, max_tokens: int) -> Policy:
    """From a run or one of its stages, an export, or any model folder or Hub id, which gets the default prompt."""
    mesh = make_mesh(MeshConfig())
    if trained := find_trained(source, "sft"):
        if trained.stage == "train_judge":
            raise UserError(f"{source} holds a judge, not a policy")
        model, template = load_model(checkpoint_of(trained), mesh), template_of(trained)
    else:
        folder = huggingface.fetch(*huggingface.split_revision(source))
        if "judge" in (notes := read_notes(folder)):
            raise UserError(f"{source} holds a judge, not a policy")
        model, template = huggingface.load(folder, mesh), validate(Prompts, notes.get("prompts", {})).policy
    longest = min(PROMPT_ROOM + max_tokens, model.arch.context)
    return Policy(Sampler(model, mesh, SamplerConfig.holding(longest)), template)
