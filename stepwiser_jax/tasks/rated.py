"""A task whose steps come labelled, in any subject. It has no answers, and needs no policy."""

from collections.abc import Iterator
from typing import NamedTuple

from stepwiser_jax.method.verdicts import Rating
from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.tasks.task import Problem, Split, Task


class Rated(NamedTuple):
    problem: str
    steps: tuple[str, ...]
    ratings: tuple[Rating | None, ...]
    """None for a step that is only context."""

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
        self.identity = fingerprint({key: fingerprint(rated) for key, rated in solutions.items()})

    def solutions(self, split: Split) -> Iterator[tuple[str, int, Rated]]:
        """Each with its problem's id, and its place among that problem's."""
        for key in (problem.id for problem in self.splits[split]):
            yield from ((key, index, rated) for index, rated in enumerate(self._solutions[key]))
