"""Judges that write nothing: one forward pass over a solution gives each step's class.

The classifier has a softmax head of its own, read at the last token of each chunk. The paper's discriminative
judge is a chat with a chunk in each user turn, and its classes are the tokens - and + of the reply.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stepwiser_jax.judging.interface import Decoding, Key, Query, Reply
from stepwiser_jax.judging.trainable import JudgeConfig, TokenReply, may_fit
from stepwiser_jax.method.chunks import CLOSE, OPEN, escape
from stepwiser_jax.method.prompts import policy_prompt
from stepwiser_jax.method.verdicts import Rating
from stepwiser_jax.model.architecture import Architecture, Weights, multiplied_parameters
from stepwiser_jax.model.decoder import Decoder
from stepwiser_jax.model.heads import spread
from stepwiser_jax.model.model import Model, Precision, compute_dtype
from stepwiser_jax.ops.kernels import Attention, Kernel
from stepwiser_jax.ops.linear import linear
from stepwiser_jax.ops.packed import packed_attention, packed_kernel
from stepwiser_jax.runtime import meter
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import BATCH, host_mesh, replicas
from stepwiser_jax.sampling.weights import for_sampling
from stepwiser_jax.training.packing import Batch, Example, pack, stack

_CLASSES: tuple[Rating, ...] = get_args(Rating)
_SHORTEST_ROW, _TOKENS_AT_ONCE = 256, 1024


def batch_shape(longest: int) -> tuple[int, int]:
    """Rows for each replica, and their length, which is a power of 2 so that few programs are compiled."""
    length = max(_SHORTEST_ROW, 1 << (longest - 1).bit_length())
    return max(1, _TOKENS_AT_ONCE // length), length


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def class_probabilities(
    arch: Architecture, mesh: Mesh, kernel: Kernel, choices: tuple[int, ...], weights: Weights, batch: Batch
) -> Array:
    """[B, T, choices]"""
    decoder = Decoder(arch, weights, mesh)
    hidden, _ = decoder(batch.tokens, batch.positions, packed_attention(mesh, kernel, batch.reach))
    return jax.nn.softmax(linear(hidden, decoder.head[...][np.array(choices)]))


class OnePassJudge:
    samples = False

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        template: str,
        config: JudgeConfig,
        precision: Precision = "auto",
        attention: Attention = "auto",
    ) -> None:
        self.config, self.longest_prompt = config, config.longest_prompt(model.arch.context)
        self._arch, self._tokenizer, self._template = model.arch, model.tokenizer, template
        self._whole_mesh, self._mesh, self._dtype = mesh, host_mesh(mesh), compute_dtype(precision, mesh)
        self._kernel = packed_kernel(attention, spread(model.arch, mesh), self._mesh, self._dtype)
        self.choices = tuple(range(config.classes))
        if config.kind == "discriminative":
            self.choices = (*self._tokenizer.encode("-"), *self._tokenizer.encode("+"))
            if len(self.choices) != 2 or len(set(self.choices)) != 2:
                raise UserError("the model's tokenizer doesn't have - and + as a token each")
        self.set_weights(model.weights)

    def set_weights(self, weights: Weights) -> None:
        self._weights: Weights = {}  # Freed first: the devices may not have room for two copies.
        self._weights = for_sampling(weights, self._arch, self._whole_mesh, self._dtype)

    def forget(self) -> None:
        """It keeps no cache."""

    def judge(self, queries: Sequence[Query], decoding: Decoding) -> Iterator[tuple[int, list[Reply]]]:
        prompts = list(map(self._prompts, queries))
        flat: dict[Key, list[int]] = {(at,): each for at, each in enumerate(itertools.chain(*prompts))}
        replies = iter(self.reply(flat, 0, 0))
        for index, own in enumerate(prompts):
            lengths = itertools.pairwise([0, *map(len, own)])
            yield index, [replace(next(replies), tokens=end - start) for start, end in lengths]

    def _prompts(self, query: Query) -> list[list[int]]:
        sizes = itertools.accumulate(map(len, query.steps))
        steps = query.steps[: sum(may_fit(len(query.problem) + size, self.longest_prompt) for size in sizes)]
        prompts = itertools.accumulate(self._parts(query.problem, steps))
        return list(itertools.takewhile(lambda prompt: len(prompt) <= self.longest_prompt, prompts))[
            query.wanted.start :
        ]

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
        return _marked(list(itertools.chain(*parts)), marks)

    def _parts(self, problem: str, steps: Sequence[str]) -> Iterator[list[int]]:
        """For each step, the ids up to where its class is read. Later steps change none of them.

        In a chat, every earlier step has the reply +, in training too, so that no verdict waits for another.
        """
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
        """Nothing is drawn. A prompt that is the start of another is read from that one's pass."""
        distinct = sorted(set(map(tuple, prompts.values())))
        examples, marks = [], {}
        for number, (prompt, after) in enumerate(itertools.pairwise([*distinct, ()])):
            marks[len(prompt)] = number, 0.0  # Its number travels through the packing as its target.
            if after[: len(prompt)] != prompt:
                examples.append(_marked(prompt, marks))
                marks = {}
        chances_of = {distinct[number]: chances for number, chances in self._read(examples).items()}
        return [_reply(prompt, *chances_of[tuple(prompt)]) for prompt in prompts.values()]

    def _read(self, examples: list[Example]) -> dict[int, list[float]]:
        """The classes' probabilities at each trained token, by its target."""
        by_target: dict[int, list[float]] = {}
        static = spread(self._arch, self._mesh), self._mesh, self._kernel, self.choices
        for (rows, length), alike in itertools.groupby(
            sorted(examples, key=lambda example: batch_shape(len(example))),
            lambda each: batch_shape(len(each)),
        ):
            for batch in stack(pack(alike, length), rows * replicas(self._mesh)):
                placed = jax.device_put(batch, NamedSharding(self._mesh, PartitionSpec(BATCH)))
                chances = np.asarray(class_probabilities(*static, self._weights, placed))[batch.trained]
                if not np.isfinite(chances).all():
                    raise UserError("the judge's logits are not finite: its weights are damaged")
                by_target.update(zip(batch.targets[batch.trained].tolist(), chances.tolist(), strict=True))
                meter.record(int((batch.positions > 0).sum()), multiplied_parameters(self._arch))
        return by_target


def _marked(tokens: Sequence[int], marks: Mapping[int, tuple[int, float]]) -> Example:
    """`marks` has the target and weight that follow each prefix of `tokens`, by the prefix's length."""
    places = range(min(marks), max(marks) + 1)
    targets, weights = zip(*(marks.get(place, (0, 0.0)) for place in places), strict=True)
    response = [*tokens[places[0] : places[-1]], 0]
    return Example(
        tokens[: places[0]], response, [at in marks for at in places], advantage=weights, targets=targets
    )


def _reply(prompt: list[int], negative: float, positive: float, neutral: float | None = None) -> TokenReply:
    return TokenReply(negative <= 0.5, positive, neutral=neutral, example=Example(prompt, []))
