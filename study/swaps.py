"""The study's second task, with no arithmetic: follow a ball while cups are swapped.

    Ball under A. Mon swap A B. Tue swap C D.

A step such as `Mon:A,A/B=B` gives the day, the ball's cup, the two cups that are swapped, and its new cup.
This file is also the example of a custom task in the manual.
"""

import random
from collections.abc import Iterator, Sequence

from stepwiser_jax import Grade, Problem, Task, WorkedCheck

CUPS = "ABCD"
DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def follow(problem: str, wrong: Sequence[int] = ()) -> list[str]:
    """The steps of a solution that is off by `wrong[i]` cups at step i."""
    start, *swaps = (sentence.split() for sentence in problem.rstrip(".").split(". "))
    cup, steps = start[-1], []
    for (day, _, one, other), off in zip(swaps, [*wrong, *[0] * len(swaps)], strict=False):
        before, cup = cup, {one: other, other: one}.get(cup, cup)
        cup = CUPS[(CUPS.index(cup) + off) % len(CUPS)]
        shown = f"\\boxed{{{cup}}}" if len(steps) == len(swaps) - 1 else cup
        steps.append(f"{day}:{before},{one}/{other}={shown}")
    return steps


def slips(source: random.Random, count: int, rate: float) -> list[int]:
    return [source.randrange(1, len(CUPS)) if source.random() < rate else 0 for _ in range(count)]


def plain(step: str) -> str:
    return step.replace("\\boxed{", "").rstrip("}")


class Swaps(Task):
    @staticmethod
    def generate(seed: int, problems: int = 30_000) -> Iterator[tuple]:
        source = random.Random(seed)
        for _ in range(problems):
            first, count = source.randrange(len(DAYS)), source.randint(2, 5)
            text = f"Ball under {source.choice(CUPS)}." + "".join(
                f" {DAYS[(first + at) % len(DAYS)]} swap {' '.join(source.sample(CUPS, 2))}."
                for at in range(count)
            )
            solution = "\n".join(follow(text, slips(source, count, 0.12)))
            yield "train", Problem(text, plain(follow(text)[-1])[-1], solution)

    def check(self, answer: str, response: str) -> Grade:
        """`b` and `cup B` are both the answer B."""
        if (boxed := super().check(answer, response).extracted) is None:
            return Grade("no_answer")
        cup = boxed.upper().replace("CUP", "").strip()
        return Grade("correct" if cup == answer else "incorrect", cup)

    def first_error(self, problem: str, steps: Sequence[str]) -> int:
        gold = follow(problem)
        return next((at for at, step in enumerate(steps) if [step.strip()] != gold[at : at + 1]), -1)

    def worked_checks(self, problem: Problem) -> list[WorkedCheck]:
        """Teaches redoing a step and comparing. The verdict is a coin flip, so only the labels can teach it."""
        source = random.Random(problem.text)
        earlier = slips(source, source.randrange(problem.text.count("swap")), 0.1)
        written = follow(problem.text, earlier + slips(source, 1, 0.5))[: len(earlier) + 1]
        redone, claimed = plain(follow(problem.text, earlier)[len(earlier)]), plain(written[-1])
        word = "same" if redone == claimed else "different" + "!" * (source.random() < 0.25)
        verdict = source.choice(["\\boxed{Positive}", "\\boxed{Negative}"])
        return [WorkedCheck(written, f"{redone};{claimed[-1]}/{redone[-1]} {word}{verdict}")]
