"""What TRL's PRMTrainer or Axolotl saves: the problem, each step and a separator are tokenised apart, and two
classes are read at each separator's last token."""

from collections.abc import Iterator, Sequence

from stepwiser_jax.judging.layouts.parts import bare, require
from stepwiser_jax.judging.scorer import Layout
from stepwiser_jax.model.model import Model


def layout(model: Model, separator: str = "\n") -> Layout:
    require(model, "trl", "linear", classes=2)
    tokenizer = model.tokenizer
    end = (tokenizer.markup if tokenizer.has_controls(separator) else tokenizer.encode_alone)(separator)

    def parts(problem: str, steps: Sequence[str]) -> Iterator[list[int]]:
        before = tokenizer.start + tokenizer.encode_alone(problem)
        for step in steps:
            yield before + tokenizer.encode_alone(bare(step)) + end
            before = []

    return Layout(parts, choices=(0, 1))
