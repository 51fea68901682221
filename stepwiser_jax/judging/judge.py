"""Judging whole solutions, with any kind of judge."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

from etils import epath

from stepwiser_jax.data.records import clean
from stepwiser_jax.data.solutions import Item, Solution
from stepwiser_jax.judging.interface import JudgeConfig, Key, Reply, StepJudge
from stepwiser_jax.judging.loading import load_step_judge
from stepwiser_jax.method.verdicts import Rating, first_error
from stepwiser_jax.runtime.errors import UserError

SHARD = 64
"""Solutions judged together: few enough that their prefixes stay cached from one step to the next."""


class StepJudgment(TypedDict):
    verdict: Rating | None
    score: float | None
    analysis: str
    neutral: NotRequired[float]


class Judgment(TypedDict):
    status: Literal["ok", "unparsable", "too_long"]
    first_error: int | None
    steps: list[StepJudgment]


class Judge:
    """Finds the first wrong step of a solution. Make one with `Judge.load`."""

    def __init__(self, steps: StepJudge) -> None:
        self._steps = steps

    @classmethod
    def load(
        cls,
        source: str | epath.PathLike,
        *,
        template: str | None = None,
        force_verdict: bool = False,
        max_tokens: int | None = None,
    ) -> "Judge":
        """From a run directory, one of its `train_judge` folders, a Hugging Face folder or a Hub id.

        The other arguments change how it is asked. `template` is Jinja text, or the path of a `.jinja` file.
        """
        return cls(load_step_judge(str(source), template, force_verdict, max_tokens))

    def judge(self, problem: str, steps: Sequence[str]) -> Judgment:
        """Greedily judges every step. The result is a row of the `judge` command, less its id."""
        listed = [] if isinstance(steps, str) else list(steps)
        if not listed or not all(isinstance(text, str) for text in (problem, *listed)):
            raise UserError("judge() takes a problem and a list of one or more steps, all text")
        return judge_solutions(self._steps, [Solution(0, clean(problem), list(map(clean, listed)))])[0]


def judge_solutions(
    judge: StepJudge,
    solutions: Sequence[Solution],
    seed: int = 0,
    temperature: float = 0.0,
    stop_at_error: bool = False,
    votes: int = 1,
) -> list[Judgment]:
    """With `stop_at_error`, steps after the first that isn't accepted are skipped, where that saves work.

    An item's labelled steps are never skipped, or late ones would be scored only where the judge did well.
    """
    judge.forget()
    prompts = [
        [judge.prompt(solution.problem, solution.steps[: step + 1]) for step in range(len(solution.steps))]
        for solution in solutions
    ]
    fits = [max(map(len, asked)) <= judge.longest_prompt for asked in prompts]
    at_once = [
        (len(each.step_labels) if isinstance(each, Item) else 1)
        if stop_at_error and not judge.config.one_pass
        else len(each.steps)
        for each in solutions
    ]
    replies: list[list[Reply]] = [[] for _ in solutions]
    while pending := [
        (index, step)
        for index, given in enumerate(replies)
        if fits[index] and all(reply.verdict for reply in given)
        for step in range(len(given), len(prompts[index]))[: 1 if given else at_once[index]]
    ]:
        asked: dict[Key, list[int]] = {
            (i, str(solutions[i].id), step): prompts[i][step] for i, step in pending
        }
        for (index, _), reply in zip(pending, _ask(judge, asked, seed, temperature, votes), strict=True):
            replies[index].append(reply)
    return [
        _judgment(given) if fit else _too_long(len(solution.steps))
        for solution, given, fit in zip(solutions, replies, fits, strict=True)
    ]


def votes_fault(config: JudgeConfig, temperature: float, votes: int) -> str | None:
    if votes > 1 and (config.one_pass or not temperature):
        return "several votes would all be the same: they need a generative judge, at a temperature above 0"
    return None


def _ask(
    judge: StepJudge, prompts: Mapping[Key, list[int]], seed: int, temperature: float, votes: int
) -> list[Reply]:
    if votes == 1:
        return judge.reply(prompts, seed, temperature)
    repeated = {(*key, vote): prompt for key, prompt in prompts.items() for vote in range(votes)}
    replies = judge.reply(repeated, seed, temperature)
    return [majority(replies[start : start + votes]) for start in range(0, len(replies), votes)]


def majority(replies: Sequence[Reply]) -> Reply:
    """The first reply on the winning side, with the mean score of all that have a verdict. That breaks a tie."""
    if not (cast := [reply for reply in replies if reply.verdict is not None]):
        return replies[0]
    score, lead = fmean(reply.score or 0 for reply in cast), sum(1 if reply.verdict else -1 for reply in cast)
    verdict = lead > 0 if lead else score >= 0.5
    return replace(next(reply for reply in cast if reply.verdict == verdict), score=score)


def _judgment(replies: list[Reply]) -> Judgment:
    error = first_error([reply.verdict for reply in replies])
    steps = [
        StepJudgment(verdict=reply.rating, score=reply.score, analysis=reply.analysis) for reply in replies
    ]
    for step, reply in zip(steps, replies, strict=True):
        if reply.neutral is not None:
            step["neutral"] = reply.neutral
    return Judgment(status="unparsable" if error is None else "ok", first_error=error, steps=steps)


def _too_long(steps: int) -> Judgment:
    unjudged = [StepJudgment(verdict=None, score=None, analysis="") for _ in range(steps)]
    return Judgment(status="too_long", first_error=None, steps=unjudged)
