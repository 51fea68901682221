"""A task that a 135M model can learn to judge: follow who has what while people swap things.

    Ann has the cup, Ben has the hat, and Eli has the pen.
    First, Ann and Ben swap things. Finally, Eli and Ann swap things. Which is Ann's in the end?

    At first: Ann: cup, Ben: hat, Eli: pen.
    Ann had cup, Ben had hat, now Ann: hat, Ben: cup; so Ann and Ben swap: Ann: hat, Ben: cup, Eli: pen.
    Eli and Ann swap: Ann: pen, Ben: cup, Eli: hat.
    In the end, Ann has the pen. So the answer is \\boxed{pen}

It uses only the interface that a user's own task has.
"""

import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stepwiser_jax.tasks.task import Problem, Split, Task, WorkedCheck
from stepwiser_jax.tasks.tracking.stories import SO, draw_story

State = dict[str, str]
"""What each person has."""

_HAS = re.compile(
    r"(\w+) (?:(?:has|holds|carries) the (\w+)(?: \w+)?"
    r"|(?:has|is \w+ with|is reading|is the|is acting as) ([\w ]+))[,.]"
)
_PAIR = re.compile(r"(\w+) and (\w+) (?:swap|trade|switch|exchange)")
_ENTRY = re.compile(r"(\w+): ([\w ]+)(?:[,.]|$)")


class Story(NamedTuple):
    start: State
    swaps: list[tuple[str, str]]
    asked: str

    @classmethod
    def read(cls, problem: str) -> "Story":
        start, rest = problem.split("\n", 1)
        return cls(_told(start), _PAIR.findall(rest), re.findall(r"Which is (\w+)'s", rest)[0])


class Tracking(Task):
    @staticmethod
    def generate(seed: int, problems: int = 2000) -> Iterator[tuple[Split, Problem]]:
        """The policy is taught flawless solutions. Those of the test split have slips, for `evaluate` to find."""
        source = random.Random(seed)
        for at in range(problems):
            split: Split = "train" if at % 10 < 8 else "validation" if at % 10 == 8 else "test"
            yield split, draw_story(source, 0.3 if split == "test" else 0)

    def first_error(self, problem: str, steps: Sequence[str]) -> int:
        state, swaps, asked = Story.read(problem)
        state = _by_initial(state)

        def is_right(at: int, step: str) -> bool:
            if at > len(swaps):
                answer = state[asked[0]]
                return _told(step) == {asked: answer} and f"\\boxed{{{answer}}}" in step
            pair = {name[0] for name in swaps[at - 1]} if at else set()
            if pair:
                one, other = pair
                state[one], state[other] = state[other], state[one]
            named = {name[0] for names in _PAIR.findall(step) for name in names}
            return named in (pair, set()) and _by_initial(_listed(step)) == state

        return next((at for at, step in enumerate(steps) if not is_right(at, step.strip())), -1)

    def worked_checks(self, problem: Problem) -> list[WorkedCheck]:
        story, steps = Story.read(problem.text), (problem.solution or "").splitlines()
        return [WorkedCheck(steps[:end], _check(story, steps[:end])) for end in range(1, len(steps) + 1)]


def _check(story: Story, steps: Sequence[str]) -> str:
    """Each phrase is one look-up or one comparison, and it stops at the first difference.

    To stay short, it follows only the two people whom the step says swap.
    """
    if len(steps) == 1:
        return "This lists the start." + _verdict(_by_initial(_listed(steps[0])) == _by_initial(story.start))
    before, now = _listed(steps[-2]), _listed(steps[-1])
    if told := _told(steps[-1]):
        name, *_ = now = told
        giver = name if name in before else name[0]
        reply, handovers = f"{name} at the end.", [(giver, name)]
    else:
        due = [(one[0], other[0]) for one, other in story.swaps[len(steps) - 2 :]]
        if not (pairs := _PAIR.findall(steps[-1]) + due):
            return "No swap is left." + _verdict(False)
        one, other = pairs[0]
        reply, handovers = f"{one} and {other} swap.", [(one, other), (other, one)]
    for giver, taker in handovers:
        given, taken = before.get(giver, "nothing"), now.get(taker, "missing")
        reply += f" {giver} had {given}, now {taker}: {taken}, {'same' if given == taken else 'different'}."
        if given != taken:
            break
    return reply + _verdict(given == taken)


def _verdict(right: bool) -> str:
    return " \\boxed{Positive}" if right else " \\boxed{Negative}"


def _told(text: str) -> State:
    """From sentences such as "Ann has the red hat.", which gives Ann the red one."""
    return {name: word or words for name, word, words in _HAS.findall(text)}


def _listed(step: str) -> State:
    return dict(_ENTRY.findall(step.rpartition(SO)[2].strip()))


def _by_initial(state: State) -> State:
    return {name[0]: thing for name, thing in state.items()}
