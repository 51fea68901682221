"""From a config to a task: its problems, cleaned and split."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Self

import pydantic
from pydantic import Field, PositiveFloat

from stepwiser_jax.data.cleaning import Cleaner
from stepwiser_jax.data.problems import Posed, read_problem_ids, read_problems
from stepwiser_jax.data.rated import read_rated
from stepwiser_jax.data.sources import read_splits
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import seed_of
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.tasks import custom
from stepwiser_jax.tasks.chains import Chains, ChainsConfig, draw_problems
from stepwiser_jax.tasks.maths import CHECK_SECONDS, Maths
from stepwiser_jax.tasks.rated import Rated, RatedSteps
from stepwiser_jax.tasks.task import HELD_OUT_FIRST, Problem, Split, Task, problem_id

Splits = dict[Split, list[Problem]]


class FieldsConfig(Settings):
    problem: str | None = None
    """The field of `task.data` that holds it, if that isn't recognised. A dot reaches into an object."""
    answer: str | None = None
    """Likewise."""
    solution: str | None = None
    """Likewise."""


class TaskConfig(Settings):
    data: str | None = None
    """Maths problems: a file, a folder, a glob, `hf:owner/name[/path]` or `tfds:NAME`. Set this or `custom` or
    both, or else `chains` or `steps`."""
    fields: FieldsConfig = FieldsConfig()
    exclude: tuple[str, ...] = ()
    """Test sets whose problems are dropped from `data` or `steps`, beside those of `evaluate.data`."""
    chains: ChainsConfig | None = None
    """The demo's generated problems, in place of `data`."""
    steps: str | None = None
    """Labelled steps, in place of `data`: PRM800K, Math-Shepherd or TRL's stepwise format."""
    custom: str | None = None
    """Your own subclass of `Task`, as `file.py:Name` or `module:Name`. With `data`, it only checks answers."""
    options: dict[str, Any] = Field(default_factory=dict)
    """For the custom task's `generate`."""
    validation_share: float = Field(0.05, gt=0, lt=0.5)
    """Held out of the training problems, if the data has no validation split."""
    test_share: float = Field(0.05, gt=0, lt=0.5)
    """Likewise, if it has no test split."""
    check_seconds: PositiveFloat = CHECK_SECONDS
    """The time that math-verify gets for one answer. Grades depend on it, so a change draws all samples again."""

    @pydantic.model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.data or self.custom, self.chains, self.steps)) != 1:
            raise ValueError("set exactly one of data (or custom), chains and steps, and the others to null")
        if self.options and (self.data or not self.custom):
            raise ValueError("options are for a custom task that generates its problems")
        if self.fields.identity() and not self.data:
            raise ValueError("fields are for data")
        if self.exclude and not (self.data or self.steps):
            raise ValueError("exclude is for data or steps")
        return self


def load_task(config: TaskConfig, seed: int, benchmark: Collection[str] = ()) -> Task:
    """`benchmark` has the ids of more problems to exclude."""
    cleaner = Cleaner(
        needs_answers=not config.steps,
        maths=bool(config.data) and not config.custom,
        excluded=set(benchmark).union(*map(read_problem_ids, config.exclude)),
    )
    rows: list[dict[str, Any]] = []

    def clean(posed: Iterable[Posed]) -> tuple[Splits, dict[str, int]]:
        kept = []
        for each in sorted(posed, key=lambda each: HELD_OUT_FIRST.index(each.split)):
            if not (dropped := cleaner.drop(each)):
                kept.append(each)
            elif each.place:
                rows.append(dropped)
        if not kept:
            first = f" The first, at {rows[0]['place']}: {rows[0]['reason']}." if rows else ""
            raise UserError(
                f"the task has no usable problem; dropped: {dict(cleaner.counts) or 'none'}.{first}\n"
                "`stepwiser data FILE --dropped` shows the rows, and task.fields names other fields to read."
            )
        return split_problems(kept, config), dict(cleaner.counts)

    task: Task
    read = read_problems(config.data or "", config.fields.identity())
    if config.chains:
        task = Chains(*clean(Posed("train", problem) for problem in draw_problems(config.chains, seed)), seed)
    elif config.steps:
        posed, solutions = _read_steps(config.steps, cleaner.counts)
        task = RatedSteps(*clean(posed), solutions)
    elif config.custom:
        own = custom.load_class(config.custom, config.check_seconds)
        drawn = read if config.data else (Posed(*pair) for pair in own.generate(seed, config.options))
        task = own.build(*clean(drawn))
    else:
        task = Maths(*clean(read), config.check_seconds)
    task.dropped_rows = rows
    return task


def _read_steps(source: str, dropped: Counter[str]) -> tuple[list[Posed], dict[str, list[Rated]]]:
    solutions: dict[str, dict[Hashable, Rated]] = defaultdict(dict)
    posed: dict[tuple[Split, str], Posed] = {}
    for index, (split, record) in enumerate(read_splits(source)):
        if not (found := read_rated(record)):
            dropped["no_label"] += 1
            continue
        key = problem_id(found[0].problem)
        posed.setdefault(
            (split, key), Posed(split, Problem(found[0].problem.strip(), ""), record.id(index), record.place)
        )
        if solutions[key].keys() >= {each.lesson for each in found}:
            dropped["repeated_solution"] += 1
        solutions[key] |= {
            each.lesson: each for each in found if each.whole or each.lesson not in solutions[key]
        }
    return list(posed.values()), {key: list(rated.values()) for key, rated in solutions.items()}


def split_problems(kept: list[Posed], config: TaskConfig) -> Splits:
    """Each split's problems, in an order set by their hashes.

    A split that the data lacks is taken from the training problems by hash, so no seed or file order
    moves a problem between splits.
    """
    given = {each.split for each in kept}
    test = 0 if "test" in given else config.test_share
    validation = 0 if "validation" in given else config.validation_share
    splits: Splits = {"train": [], "validation": [], "test": []}
    for key, (split, problem) in sorted(
        {each.problem.id: (each.split, each.problem) for each in kept}.items()
    ):
        if split == "train" and (place := seed_of("split", key) / 2**64) < test + validation:
            split = "test" if place < test else "validation"
        splits[split].append(problem)
    if empty := [split for split, members in splits.items() if not members]:
        raise UserError(
            f"the task's {len(kept)} problem(s) leave the {empty[0]} split empty; add more, or raise its share"
        )
    return splits
