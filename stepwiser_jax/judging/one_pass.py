"""The judges that we train to write nothing: one forward pass over a solution gives each step's class.

The classifier has a softmax head of its own, read at the last token of each chunk. The paper's discriminative
judge is a chat with a chunk in each user turn, and its classes are the tokens - and + of the reply.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from jax.sharding import Mesh

from stepwiser_jax.judging.interface import Key
from stepwiser_jax.judging.scorer import Layout, StepScorer, marked, reply_of
from stepwiser_jax.judging.trainable import JudgeConfig, TokenReply
from stepwiser_jax.method.chunks import CLOSE, OPEN, escape
from stepwiser_jax.method.prompts import policy_prompt
from stepwiser_jax.method.verdicts import Rating
from stepwiser_jax.model.model import Model, Precision
from stepwiser_jax.ops.kernels import Attention
from stepwiser_jax.training.packing import Example

_CLASSES: tuple[Rating, ...] = get_args(Rating)


class OnePassJudge(StepScorer):
    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        template: str,
        config: JudgeConfig,
        precision: Precision = "auto",
        attention: Attention = "auto",
    ) -> None:
        self.config, self._tokenizer, self._template = config, model.tokenizer, template
        signs = config.kind == "discriminative"
        choices = tuple(map(model.tokenizer.token, "-+") if signs else range(config.classes))
        longest = config.longest_prompt(model.arch.context)
        super().__init__(model, mesh, Layout(self._lay_out, choices), longest, precision, attention)

    def prompt(self, problem: str, steps: Sequence[str]) -> list[int]:
        return list(itertools.chain(*self._parts(problem, steps)))

    def example(
        self, problem: str, steps: Sequence[str], taught: Mapping[int, tuple[Rating, float]]
    ) -> Example:
        """`taught` has the class and weight of each step that gets loss."""
        parts = list(self._parts(problem, steps))
        ends = list(itertools.accumulate(map(len, parts)))
        marks = {
            ends[at]: (self.choices[_CLASSES.index(rating)], weight)
            for at, (rating, weight) in taught.items()
        }
        return marked(list(itertools.chain(*parts)), marks)

    def _lay_out(self, problem: str, steps: Sequence[str]) -> Iterator[list[int]]:
        """In a chat, every earlier step has the reply +, in training too, so that no verdict waits for another."""
        tokenizer = self._tokenizer
        for at, chunk in enumerate(f"{OPEN}{escape(step.strip())}{CLOSE}" for step in steps):
            if at:
                chat = self.config.kind == "discriminative"
                yield (
                    [self.choices[True], *tokenizer.follow_up(chunk)]
                    if chat
                    else tokenizer.encode(f"\n{chunk}")
                )
            elif self.config.kind == "classifier":
                yield tokenizer.prompt(policy_prompt(self._template, problem)) + tokenizer.encode(chunk)
            else:
                yield tokenizer.prompt(f"{policy_prompt(self._template, problem)}\n{chunk}")

    def reply(
        self, prompts: Mapping[Key, list[int]], seed: int, temperature: float, scores: bool = True
    ) -> list[TokenReply]:
        """Nothing is drawn."""
        return [
            TokenReply(**vars(reply_of(chances)), example=Example(prompt, []))
            for prompt, chances in zip(prompts.values(), self._chances([*prompts.values()]), strict=True)
        ]
