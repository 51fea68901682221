"""Judging whole solutions, and loading a judge from wherever it is stored."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from etils import epath

from stepwiser_jax.data.records import clean
from stepwiser_jax.data.solutions import Solution
from stepwiser_jax.judging.generative import GenerativeJudge, JudgeConfig, Key, Reply
from stepwiser_jax.method.prompts import Prompts
from stepwiser_jax.method.verdicts import first_error
from stepwiser_jax.model import huggingface
from stepwiser_jax.model.model import Precision
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.runtime.mesh import MeshConfig, make_mesh
from stepwiser_jax.runtime.settings import Settings, validate
from stepwiser_jax.runtime.store import read_record
from stepwiser_jax.sampling.sampler import Sampler, SamplerConfig
from stepwiser_jax.training.checkpoints import load_model

CARD = "judge.json"
SHARD = 64
"""Solutions judged together: few enough that their prefixes stay cached from one step to the next."""


class Card(Settings):
    """How a judge was trained to be asked. It is stored beside the weights."""

    prompts: Prompts = Prompts()
    judge: JudgeConfig = JudgeConfig()
    precision: Precision = "auto"


class StepJudgment(TypedDict):
    verdict: Literal["positive", "negative"] | None
    score: float | None
    analysis: str


class Judgment(TypedDict):
    status: Literal["ok", "unparsable", "too_long"]
    first_error: int | None
    steps: list[StepJudgment]


class Judge:
    """Finds the first wrong step of a solution. Make one with `Judge.load`."""

    def __init__(self, steps: GenerativeJudge) -> None:
        self._steps = steps

    @classmethod
    def load(cls, source: str | epath.PathLike) -> "Judge":
        """From a run directory, one of its `train_judge` folders, a Hugging Face folder or a Hub id."""
        return cls(load_step_judge(str(source)))

    def judge(self, problem: str, steps: Sequence[str]) -> Judgment:
        """Greedily judges every step. The result is a row of the `judge` command, less its id."""
        listed = [] if isinstance(steps, str) else list(steps)
        if not listed or not all(isinstance(text, str) for text in (problem, *listed)):
            raise UserError("judge() takes a problem and a list of one or more steps, all text")
        return judge_solutions(self._steps, [Solution(0, clean(problem), list(map(clean, listed)))])[0]


def load_step_judge(source: str) -> GenerativeJudge:
    path, mesh = epath.Path(source).expanduser(), make_mesh(MeshConfig())
    if (path / "run.json").exists():
        folder = path / read_record(path / "run.json")["stages"].get("train_judge", "train_judge")
        if not (folder / "done.json").exists():
            others = [str(card.parent) for card in path.glob(f"train_judge/*/{CARD}")]
            hint = f" Judges trained with other settings: {', '.join(others)}" if others else ""
            raise UserError(f"{source} hasn't finished train_judge with its latest settings.{hint}")
        path = folder
    if (path / CARD).exists():
        card, model = validate(Card, read_record(path / CARD)), load_model(path / "best", mesh)
    else:
        card, model = Card(), huggingface.load(huggingface.fetch(source), mesh)
    room = SamplerConfig(cache_tokens=max(4096, 4 * min(card.judge.context, model.arch.context)))
    return GenerativeJudge(Sampler(model, mesh, room, card.precision), card.prompts.judge, card.judge)


def judge_solutions(
    judge: GenerativeJudge,
    solutions: Sequence[Solution],
    seed: int = 0,
    temperature: float = 0.0,
    stop_at_error: bool = False,
) -> list[Judgment]:
    """With `stop_at_error`, steps after the first verdict that isn't positive are not judged."""
    judge.sampler.forget()
    prompts = [
        [judge.prompt(solution.problem, solution.steps[: step + 1]) for step in range(len(solution.steps))]
        for solution in solutions
    ]
    fits = [max(map(len, asked)) <= judge.longest_prompt for asked in prompts]
    replies: list[list[Reply]] = [[] for _ in solutions]
    while pending := [
        (index, step)
        for index, given in enumerate(replies)
        if fits[index] and all(reply.verdict for reply in given)
        for step in range(len(given), len(prompts[index]))[: 1 if stop_at_error else None]
    ]:
        asked: dict[Key, list[int]] = {
            (i, str(solutions[i].id), step): prompts[i][step] for i, step in pending
        }
        for (index, _), reply in zip(pending, judge.reply(asked, seed, temperature), strict=True):
            replies[index].append(reply)
    return [
        _judgment(given) if fit else _too_long(len(solution.steps))
        for solution, given, fit in zip(solutions, replies, fits, strict=True)
    ]


def _judgment(replies: list[Reply]) -> Judgment:
    error = first_error([reply.verdict for reply in replies])
    steps = [
        StepJudgment(
            verdict=None if reply.verdict is None else "positive" if reply.verdict else "negative",
            score=reply.score,
            analysis=reply.analysis,
        )
        for reply in replies
    ]
    return Judgment(status="unparsable" if error is None else "ok", first_error=error, steps=steps)


def _too_long(steps: int) -> Judgment:
    unjudged = [StepJudgment(verdict=None, score=None, analysis="") for _ in range(steps)]
    return Judgment(status="too_long", first_error=None, steps=unjudged)
