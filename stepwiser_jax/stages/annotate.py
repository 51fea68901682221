"""Estimates Q after each chunk of the policy's own solutions, by Monte Carlo rollouts.

Responses and outcomes go to a `samples` folder that doesn't depend on M, the label rule or how much is
labelled. This stage draws only what that folder lacks, and writes the solutions that `label` reads.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from stepwiser_jax.method.chunks import Chunk, find_paragraphs, tag, usual_gap
from stepwiser_jax.method.metrics import percent
from stepwiser_jax.method.sequential import Estimate, Labeller, all_rollouts, estimates
from stepwiser_jax.runtime import hosts
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.hashing import fingerprint, seed_of
from stepwiser_jax.runtime.progress import log, progress
from stepwiser_jax.runtime.settings import Settings
from stepwiser_jax.sampling.requests import Sampling
from stepwiser_jax.search.policy import Policy
from stepwiser_jax.stages.context import Context
from stepwiser_jax.stages.reuse import Given
from stepwiser_jax.stages.rollouts import Annotation, Outcome, Outcomes, Plan, RolloutRounds, respond
from stepwiser_jax.store.files import Row
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Problem, Split, Status

SPLITS: tuple[Split, ...] = ("train", "validation")
SAMPLE_SETTINGS = {"responses", "temperature", "max_tokens"}
"""The settings that a stored response or outcome depends on."""

_OUTCOME_KEY = ("id", "solution", "cut", "index")


class AnnotateConfig(Settings):
    problems: PositiveInt | None = None
    """Training problems to use, before the pass-rate filter; null for all."""
    validation_problems: PositiveInt = 256
    """Likewise."""
    responses: int = Field(16, ge=2)
    """Per problem. Problems whose responses are all right or all wrong are dropped."""
    solutions: PositiveInt = 16
    """Distinct responses labelled per problem, right and wrong ones in turn."""
    steps: Literal["chunks", "blank_lines"] = "chunks"
    """What is labelled: the policy's chunks, or the text between its blank lines."""
    rollouts: PositiveInt = 16
    """M: per chunk."""
    adaptive: bool = False
    """Draw only as many of the M rollouts as the label rule needs."""
    certainty: float = Field(0.98, gt=0.5, le=1)
    """With `adaptive` and a relative rule: stop when all M would give the same label with this chance."""
    stop_when_enough: bool = False
    """Stop at the number of examples that `train_judge` will read, labelling few solutions of many problems. It counts
    steps, before `label`'s filters: too few with those, or for a judge that trains on whole solutions."""
    temperature: PositiveFloat = 1.0
    """Of responses and rollouts."""
    max_tokens: PositiveInt = 8192
    """Of a response, and of a prefix with its rollout."""
    shard_problems: PositiveInt = 256
    """Problems per committed shard: the most that an interruption loses on each host. Samples are stored by shard,
    so a change draws them again."""


@dataclass(frozen=True)
class Demand:
    """What the later stages will read."""

    labeller: Labeller
    examples: int
    balanced: bool

    def labels_in(self, rows: Sequence[Row]) -> Counter[bool]:
        estimated = (q_of(row, solution) for row in rows for solution in row["solutions"])
        return Counter(label.positive for q in estimated for label in self.labeller.labels(q))

    def met_by(self, labels: Counter[bool]) -> bool:
        return (2 * min(labels[True], labels[False]) if self.balanced else labels.total()) >= self.examples


def run(
    config: AnnotateConfig,
    context: Context,
    demand: Demand,
    given: Given | None,
    tuned: Folder,
    samples: Folder,
    folder: Folder,
) -> dict[str, Any]:
    policy = context.policy(context.load(tuned.path / "latest"))
    adaptive = functools.partial(demand.labeller.next_rollouts, certainty=config.certainty)
    plan = adaptive if config.adaptive else all_rollouts
    annotator = _Annotator(config, context, policy, plan, given, samples, folder)
    annotator.cover("train", config.problems, demand if config.stop_when_enough else None)
    annotator.cover("validation", config.validation_problems)
    summary = hosts.on_first(lambda: _summarise(folder))
    if given and (left := sum(map(len, given.values())) - summary["solutions"]):
        log.warning(
            f"{left} of the given solutions are not labelled: repeats, those past annotate's limits on problems, "
            "solutions and tokens, and those to problems that the policy always or never solves"
        )
    return summary


def q_of(row: Row, solution: Row) -> list[Estimate]:
    """Q before the first chunk and after each, for a solution in a row that this stage wrote."""
    responses = [status == "correct" for status in row["responses"]]
    outcomes = [[status == "correct" for status in drawn] for drawn in solution["outcomes"]]
    correct = solution["correct"] if "correct" in solution else responses[solution["index"]]
    return estimates(responses, outcomes, correct, row["rollouts"])


@dataclass
class _Annotator:
    config: AnnotateConfig
    context: Context
    policy: Policy
    plan: Plan
    given: Given | None
    samples: Folder
    folder: Folder

    def cover(self, split: Split, limit: int | None, until: Demand | None = None) -> None:
        """Commits the shards of the split's first `limit` problems, or enough of them to meet `until`."""
        posed = (p for p in self.context.task.splits[split] if self.given is None or p.id in self.given)
        problems, size = list(itertools.islice(posed, limit)), self.config.shard_problems
        turns = range(self.config.solutions)
        # When it may stop early, every problem has one solution labelled before any has two.
        passes = [turns[turn : turn + 1] for turn in turns] if until else [turns]
        shards = {
            f"{split}-{ranks.start:03d}-{start // size:05d}": (problems[start : start + size], ranks)
            for ranks, start in itertools.product(passes, range(0, len(problems), size))
        }
        names = list(shards)
        missing = set(self.folder.missing(names))
        done = sum(len(shards[name][0]) for name in shards.keys() - missing)
        with progress(f"annotate {split}", len(passes) * len(problems), "problem", done) as advance:

            def commit(wave: list[str]) -> None:
                todo = [name for name in wave if name in missing]
                for name in self.folder.make(todo, lambda name: self._annotate(*shards[name])):
                    advance(len(shards[name][0]))

            if until:
                # Within one pass, or two hosts would draw the same problems' responses at once.
                self._commit_until(until, names, min(hosts.count(), len(names) // len(passes)) or 1, commit)
            else:
                commit(names)

    def _commit_until(
        self, demand: Demand, names: list[str], width: int, commit: Callable[[list[str]], None]
    ) -> None:
        """Goes in waves of `width` shards, and keeps the same shards on any number of hosts."""
        labels: Counter[bool] = Counter()
        for start in range(0, len(names), width):
            commit(wave := names[start : start + width])
            mine = demand.labels_in(
                [row for name in hosts.share(wave) for row in self.folder.table(name).to_pylist()]
            )
            for used, (positive, negative) in enumerate(hosts.gather([mine[True], mine[False]]), start + 1):
                labels.update({True: positive, False: negative})
                if demand.met_by(labels):
                    hosts.on_first(functools.partial(self.folder.discard, names[used:]))
                    return
        log.warning(f"the problems give fewer than the {demand.examples} examples that train_judge reads")

    def _annotate(self, problems: list[Problem], ranks: range) -> Sequence[Row]:
        """A row per problem, with those of its solutions whose turn is in `ranks`."""
        config, task = self.config, self.context.task
        sampling = Sampling(seed_of(self.context.seed, "annotate"), config.temperature)
        shard = fingerprint([problem.id for problem in problems])
        if not self.samples.has(name := f"responses-{shard}"):
            self.samples.write(
                name, respond(self.policy, task, problems, config.responses, config.max_tokens, sampling)
            )
        rows = self.samples.table(name).to_pylist()
        chosen = {
            row["id"]: list(itertools.islice(self._solutions(row), ranks.start, ranks.stop)) for row in rows
        }
        known: Outcomes = {
            tuple(row[key] for key in _OUTCOME_KEY): Outcome(row["status"], row["tokens"])
            for row in self.samples.rows(f"outcomes-{shard}")
        }
        stored = len(known)
        rounds = RolloutRounds(self.policy, task, self.plan, config.rollouts, config.max_tokens, known)
        rounds.run([annotation for annotations in chosen.values() for annotation in annotations], sampling)
        if new := sorted(list(known.items())[stored:]):
            drawn = [dict(zip(_OUTCOME_KEY, key, strict=True)) | outcome._asdict() for key, outcome in new]
            self.samples.write(f"outcomes-{shard}-{self.folder.path.name}-{ranks.start:03d}", drawn)
        return [self._describe(row, chosen[row["id"]]) for row in rows]

    def _solutions(self, row: Row) -> Iterator[Annotation]:
        """A problem's distinct, finished responses, right and wrong in turn; none if it fails the filter."""
        statuses = [response["status"] for response in row["responses"]]
        if not 0 < statuses.count("correct") < len(statuses):
            return
        sides: dict[bool, dict[tuple[int, ...], int]] = {True: {}, False: {}}
        for index, tokens, status in self._candidates(row):
            if status not in ("truncated", "timed_out"):
                sides[status == "correct"].setdefault(tuple(tokens), index)
        first = seed_of(self.context.seed, "first", row["id"]) % 2 == 0
        for pair in itertools.zip_longest(sides[first].items(), sides[not first].items()):
            for ids, index in filter(None, pair):
                if chunks := self._steps(ids):
                    yield Annotation(
                        row, index, list(ids), ids in sides[True], [chunk.end for chunk in chunks]
                    )

    def _steps(self, response: Sequence[int]) -> list[Chunk]:
        if self.config.steps == "chunks" or self.given:
            return self.policy.chunks(response)
        return find_paragraphs(self.policy.sampler.tokenizer.pieces(response))

    def _candidates(self, row: Row) -> Iterator[tuple[int, list[int], Status]]:
        """The index, tokens and grade of the policy's responses, or of the solutions that the user brings."""
        if self.given is None:
            yield from ((at, each["tokens"], each["status"]) for at, each in enumerate(row["responses"]))
            return
        tokenizer = self.policy.sampler.tokenizer
        # From a prefix that isn't laid out as the policy's own, rollouts fail though its steps are right.
        own = (tokenizer.decode(each["tokens"]) for each in row["responses"])
        gap = usual_gap(own)
        for steps in self.given[row["id"]]:
            if self.config.steps == "blank_lines":
                steps = [part.text for step in steps for part in find_paragraphs([step.encode()])]
            tokens = tokenizer.encode(text := tag([step.rstrip() + gap for step in steps]))
            too_long = len(tokens) > self.policy.room(row["prompt"], self.config.max_tokens)
            grade = self.context.task.grade(row["answer"], self.policy.text(tokens), too_long)
            yield seed_of(text) >> 2, tokens, grade.status

    def _describe(self, row: Row, annotations: list[Annotation]) -> Row:
        return {
            "id": row["id"],
            "problem": row["problem"],
            "responses": [response["status"] for response in row["responses"]],
            "response_tokens": sum(len(response["tokens"]) for response in row["responses"]),
            "rollouts": self.config.rollouts,
            "solutions": [
                {
                    "index": each.solution,
                    "correct": each.correct,
                    "chunks": [chunk.text for chunk in self._steps(each.prefix(len(each.ends)))],
                    "outcomes": [[outcome.status for outcome in drawn] for drawn in each.outcomes],
                    "rollout_tokens": sum(outcome.tokens for drawn in each.outcomes for outcome in drawn),
                }
                for each in annotations
            ],
        }


def _summarise(folder: Folder) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    responses: Counter[str] = Counter()
    rollouts: Counter[str] = Counter()
    for split in SPLITS:
        for row in folder.rows(f"{split}-000"):
            responses.update(row["responses"])
            counts.update(problems=1, too_long=not row["responses"], response_tokens=row["response_tokens"])
            counts.update(kept_problems=0 < row["responses"].count("correct") < len(row["responses"]))
        solutions = counts["solutions"]
        for solution in (solution for row in folder.rows(split) for solution in row["solutions"]):
            rollouts.update(status for drawn in solution["outcomes"] for status in drawn)
            counts.update(
                solutions=1, chunks=len(solution["chunks"]), rollout_tokens=solution["rollout_tokens"]
            )
        if counts["solutions"] == solutions:
            raise UserError(
                f"no {split} problem has both right and wrong responses to label (so far: {dict(responses)}). "
                "Use more problems or responses, fine-tune for longer, or raise annotate.max_tokens."
            )
    if counts["chunks"] < 1.2 * counts["solutions"]:
        log.warning(
            f"{counts['solutions']} solutions have only {counts['chunks']} steps, so most labels are just the final "
            "answer's grade: see annotate.steps, and how the worked solutions are cut"
        )
    everything = responses + rollouts
    for status, advice in (("truncated", "annotate.max_tokens"), ("timed_out", "task.check_seconds")):
        if everything[status] > 0.05 * everything.total():
            log.warning(
                f"{everything[status]} of {everything.total()} samples are {status}, and count as wrong: see {advice}"
            )
    return {
        **{name: int(count) for name, count in counts.items()},
        "pass_rate": percent(responses["correct"], responses.total()),
        "responses": dict(responses),
        "rollouts": dict(rollouts),
        "generated_tokens": counts["response_tokens"] + counts["rollout_tokens"],
    }
