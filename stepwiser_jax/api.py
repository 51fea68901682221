"""The public classes that load and run models."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

from etils import epath

from stepwiser_jax.data.limits import STEPS
from stepwiser_jax.data.records import clean
from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.interface import StepJudge
from stepwiser_jax.judging.judge import Judgment, judge_in_shards, scores_of
from stepwiser_jax.judging.loading import find_judge, load_judge
from stepwiser_jax.method.chunks import split_steps
from stepwiser_jax.method.paths import PathScore
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.settings import validate
from stepwiser_jax.sampling.devices import Devices
from stepwiser_jax.search.methods import Method
from stepwiser_jax.search.policy import Policy, find_policy
from stepwiser_jax.search.solving import SolveConfig, Solved, solve

Solutions = Iterable[tuple[str, Sequence[str]]]
"""Each a problem and its steps."""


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
        return cls(load_judge(find_judge(str(source)), None, template, force_verdict, max_tokens))

    def judge(self, problem: str, steps: Sequence[str]) -> Judgment:
        """Greedily judges every step. The result is a row of the `judge` command, less its id."""
        return self.judge_many([(problem, steps)])[0]

    def judge_many(self, solutions: Solutions) -> list[Judgment]:
        """As `judge`, in batches."""
        return list(judge_in_shards(self._steps, [_solution(*pair) for pair in solutions]))

    def score_paths(self, solutions: Solutions, by: PathScore = "mean") -> list[float]:
        """One number for each solution. A step with no verdict scores 0, as do all of a solution that is too long."""
        _check_path_score(by)
        return [float(scores_of(judgment)[by]) for judgment in self.judge_many(solutions)]

    def reward(self, by: PathScore = "mean") -> Callable[..., list[float]]:
        """A function for TRL's `reward_funcs`. The problem is the data set's `problem` column, or else the prompt."""
        _check_path_score(by)

        def stepwiser(prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
            solutions = [
                Solution(0, _said(problem, "user"), split_steps(_said(completion, "assistant")))
                for problem, completion in zip(columns.get("problem", prompts), completions, strict=True)
            ]
            return [float(scores_of(judgment)[by]) for judgment in judge_in_shards(self._steps, solutions)]

        return stepwiser


class Solver:
    """Solves problems with a policy, under the guidance of a judge. Make one with `Solver.load`."""

    def __init__(self, policy: Policy, judge: Judge | None, max_tokens: int) -> None:
        self._policy, self._judge, self._max_tokens = policy, judge._steps if judge else None, max_tokens

    @classmethod
    def load(
        cls, policy: str | epath.PathLike, judge: Judge | None = None, *, max_tokens: int = 2048
    ) -> "Solver":
        """`policy` is a run directory, one of its stages, a Hugging Face folder or a Hub id."""
        max_tokens = validate(SolveConfig, {"max_tokens": max_tokens}).max_tokens
        return cls(find_policy(str(policy)).load(Devices(), max_tokens), judge, max_tokens)

    def solve(
        self,
        problems: Sequence[str],
        method: Method = "chunk_reset",
        *,
        size: int = 5,
        path_score: PathScore = "min",
        temperature: float = 1.0,
        seed: int = 0,
    ) -> list[Solved]:
        """`size` counts attempts at a chunk, a beam's candidates at a step, or whole solutions."""
        if isinstance(problems, str) or not all(isinstance(text, str) for text in problems):
            raise UserError("solve() takes a list of problems, each text")
        settings = {
            "method": method,
            "size": size,
            "path_score": path_score,
            "temperature": temperature,
            "seed": seed,
        }
        config = validate(SolveConfig, settings | {"max_tokens": self._max_tokens})
        return list(solve(config, self._policy, self._judge, list(map(clean, problems))))


def _solution(problem: str, steps: Sequence[str]) -> Solution:
    listed = [] if isinstance(steps, str) else list(steps)
    if not listed or not all(isinstance(text, str) for text in (problem, *listed)):
        raise UserError("a judge takes a problem and a list of one or more steps, all text")
    if len(listed) > STEPS:
        raise UserError(f"a solution may have at most {STEPS} steps, not {len(listed)}")
    return Solution(0, clean(problem), list(map(clean, listed)))


def _said(chat: Any, role: str) -> str:
    """Plain text, or the last turn of `role` in a list of messages."""
    turns = [chat] if isinstance(chat, str) else [turn["content"] for turn in chat if turn["role"] == role]
    if not turns or not isinstance(turns[-1], str):
        raise UserError(f"expected text, or messages with a text from the {role}, not {chat!r:.80}")
    return clean(turns[-1])


def _check_path_score(by: str) -> None:
    if by not in get_args(PathScore):
        raise UserError(f"a path score is one of {', '.join(get_args(PathScore))}, not {by!r}")
