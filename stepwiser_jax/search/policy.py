"""The policy: a sampler and the prompt that asks it to solve a problem."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwiser_jax.method.chunks import Chunk, find_chunks, untag
from stepwiser_jax.method.prompts import policy_prompt
from stepwiser_jax.sampling.sampler import Sampler


@dataclass(frozen=True)
class Policy:
    sampler: Sampler
    template: str

    def prompt(self, problem: str) -> list[int]:
        return self.sampler.tokenizer.prompt(policy_prompt(self.template, problem))

    def room(self, prompt: Sequence[int], max_tokens: int) -> int:
        """How long a response can be."""
        return min(max_tokens, self.sampler.arch.context - len(prompt))

    def chunks(self, response: Sequence[int]) -> list[Chunk]:
        return find_chunks(self.sampler.tokenizer.pieces(response))

    def text(self, response: Sequence[int]) -> str:
        """Without the chunk tags, for the answer checker."""
        return untag(self.sampler.tokenizer.decode(response))
