"""Cuts a reasoning model's long trace into steps that are worth a verdict. The steps join to the text."""

import re
from collections.abc import Sequence

from stepwiser_jax.method.chunks import OPEN, cut, find_chunks, segment
from stepwiser_jax.method.thinking import END_THINK, THINK

MANY = 64
"""Up to this many steps are left as the rule cuts them."""
STEP_CHARACTERS, _MOST_CHARACTERS = 500, 2000

_TURN = re.compile(r"(?:but |oh,? |no,? )?(?:wait|hmm|alternatively|actually|okay|now|let me|let's)\b", re.I)


def split_steps(solution: str) -> list[str]:
    """At its chunk tags if it starts with one, and otherwise by rule.

    Thinking, or what follows it, that has more than `MANY` steps is gathered into about 48.
    """
    if solution.lstrip().startswith(OPEN):
        return [chunk.text for chunk in find_chunks([solution.encode()])]
    return [
        step
        for part in _apart(_pieces(solution))
        for step in (
            _gather(part, min(len("".join(part)) // 48, _MOST_CHARACTERS)) if len(part) > MANY else part
        )
    ]


def split_response(response: str, opened: str = "") -> list[str]:
    """For a policy, whose steps must stay as they are while it writes on. So its thinking has steps of a fixed size.

    `opened` is the think tag, if the prompt ends with it.
    """
    if not (opened + response).lstrip().startswith(THINK):
        return segment(response)
    thinking, said = _apart(pieces := _pieces(response))
    return _gather(thinking, STEP_CHARACTERS) + said if thinking else _gather(pieces, STEP_CHARACTERS)


def _pieces(text: str) -> list[str]:
    """A paragraph of very many lines is no step, whatever they say."""
    lines = (cut(step, r"\n\s*") if step.count("\n") > MANY else [step] for step in segment(text))
    return [line for each in lines for line in each if line]


def _apart(pieces: list[str]) -> tuple[list[str], list[str]]:
    """Those up to the end of the thinking, and the rest."""
    end = next((at + 1 for at, piece in enumerate(pieces) if END_THINK in piece), 0)
    return pieces[:end], pieces[end:]


def _gather(pieces: Sequence[str], size: int) -> list[str]:
    """A step ends once it has `size` characters; or half as many, if the model then turns to something else."""
    steps: list[str] = []
    for piece in pieces:
        if steps and len(steps[-1]) < (size / 2 if _TURN.match(piece) else size):
            steps[-1] += piece
        else:
            steps.append(piece)
    return steps
