"""RLHFlow's PRMs: a chat with a step in each user turn. Every reply is +, and is weighed against - just before it."""

from collections.abc import Iterator, Sequence

from stepwiser_jax.judging.layouts.parts import require
from stepwiser_jax.judging.scorer import Layout
from stepwiser_jax.model.model import Model


def layout(model: Model) -> Layout:
    require(model, "rlhflow", "language", chat=True)
    tokenizer = model.tokenizer
    minus, plus = map(tokenizer.token, "-+")

    def parts(problem: str, steps: Sequence[str]) -> Iterator[list[int]]:
        for at, step in enumerate(map(str.strip, steps)):
            yield [plus, *tokenizer.follow_up(step)] if at else tokenizer.prompt(f"{problem} {step}")

    return Layout(parts, choices=(minus, plus))
