"""A task whose steps come labelled, in any subject. It has no answers, and needs no policy."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from stepwiser_jax.method.verdicts import Rating
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.tasks.task import Problem, Split, Task


class Rated(NamedTuple):
    problem: str
    steps: tuple[str, ...]
    ratings: tuple[Rating | None, ...]
    """None for a step that is only context."""
    whole: bool = True
    """False for what can be learnt from but is no solution to score on: another candidate for one step, or a path
    that was given up."""

    @property
    def lesson(self) -> Hashable:
        """All that training reads."""
        return self.problem, self.steps, self.ratings

    @property
    def first_error(self) -> int | None:
        """-1 if there is none; None if a step before it has no label."""
        for index, rating in enumerate(self.ratings):
            if rating in (None, "negative"):
                return index if rating else None
        return -1


class RatedSteps(Task):
    def __init__(
        self, splits: dict[Split, list[Problem]], dropped: dict[str, int], solutions: dict[str, list[Rated]]
    ) -> None:
        """`solutions` are by problem id."""
        super().__init__(splits, dropped)
        self._solutions = solutions
        self.identity = fingerprint(
            {key: fingerprint([each.lesson for each in rated]) for key, rated in solutions.items()}
        )

    def solutions(self, split: Split) -> Iterator[tuple[str, int, Rated]]:
        """Each with its problem's id, and its place among that problem's."""
        for key in (problem.id for problem in self.splits[split]):
            yield from ((key, index, rated) for index, rated in enumerate(self._solutions[key]))
