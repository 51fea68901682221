"""The policy: a sampler and the prompt that asks it to solve a problem."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwiser_jax.method.chunks import Chunk, find_chunks, untag
from stepwiser_jax.method.prompts import Prompts, policy_prompt
from stepwiser_jax.model.handles import Handle, find_model
from stepwiser_jax.model.model import Model
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.progress import log
from stepwiser_jax.runtime.settings import validate
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.sampling.sampler import Sampler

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


@dataclass(frozen=True)
class PolicyHandle:
    """A model, and how it writes solutions."""

    model: Handle
    prompt: str

    def load(self, devices: Devices, max_tokens: int) -> Policy:
        log.info(f"policy: {self.model.name}")
        return self.serve(devices.load(self.model), devices, max_tokens)

    def serve(self, model: Model, devices: Devices, max_tokens: int) -> Policy:
        """With other weights, such as those being trained."""
        return Policy(devices.sampler(model, PROMPT_ROOM + max_tokens), self.prompt)


def find_policy(source: str) -> PolicyHandle:
    """At a run or one of its stages, an export, or any model folder or Hub id, which gets the default prompt."""
    if "judge" in (card := (model := find_model(source, "policy")).card):
        raise UserError(f"{source} holds a judge, not a policy")
    return PolicyHandle(model, validate(Prompts, card.get("prompts", {})).policy)
