"""Draws stories of people who swap things, and writes out their solutions in varied layouts."""

import random
from collections.abc import Callable
from typing import NamedTuple

from stepwiser_jax.tasks.task import Problem
from stepwiser_jax.tasks.tracking import words

SO = "; so "
"""Parts a step's working from its conclusion."""

_VERBS = ["swap", "swap", "trade", "switch", "exchange"]


class Theme(NamedTuple):
    has: str
    """A phrase with a place for the thing."""
    plural: str
    draw: Callable[[], str]


def _theme(source: random.Random) -> Theme:
    """Titles and jobs often share a word, so that comparing first words is not enough."""
    thing, pick = source.choice(words.THINGS), source.choice
    moods, places = source.sample(words.MOODS, 3), source.sample(words.PLACES, 5)
    ranks, jobs = source.sample(words.RANKS, 2), source.sample(words.JOBS, 4)

    def title() -> str:
        place = pick(places)
        return pick([place, f"The {place}", f"The {pick(moods)} {place}", words.made_up(source)])

    return pick(
        [
            Theme(f"{pick(['has', 'holds'])} the {{}} {thing}", f"{thing}s", lambda: pick(words.COLOURS)),
            Theme(f"{pick(['has', 'carries'])} the {{}}", "things", lambda: pick(words.THINGS)),
            Theme(
                f"is {pick(['paired', 'sitting', 'working'])} with {{}}",
                "partners",
                lambda: pick([pick(words.NAMES), words.made_up(source)]),
            ),
            Theme(pick(["has {}", "is reading {}"]), pick(["books", "novels"]), title),
            Theme(
                pick(["is the {}", "is acting as {}"]),
                pick(["jobs", "roles", "places"]),
                lambda: pick(["", f"{pick(ranks)} "]) + pick(jobs),
            ),
        ]
    )


def _distinct(count: int, draw: Callable[[], str], key: Callable[[str], str] = str) -> list[str]:
    drawn: dict[str, str] = {}
    while len(drawn) < count:
        drawn.setdefault(key(word := draw()), word)
    return list(drawn.values())


def draw_story(source: random.Random, slip_rate: float) -> Problem:
    """With chance `slip_rate`, a step of the solution swaps the wrong people."""
    theme, pick = _theme(source), source.choice
    people = _distinct(pick([3, 3, 3, 3, 3, 4, 5]), lambda: pick(words.NAMES), key=lambda name: name[0])
    start = dict(zip(people, _distinct(len(people), theme.draw), strict=True))
    swaps = [source.sample(people, 2) for _ in range(pick([2, 2, 3]))]
    asked, verb = pick(swaps[-1] + people), pick(_VERBS)

    holdings = [f"{person} {theme.has.format(thing)}" for person, thing in start.items()]
    text = f"{', '.join(holdings[:-1])}, and {holdings[-1]}.\n"
    for word, (one, other) in zip(["First", *["Then"] * (len(swaps) - 2), "Finally"], swaps, strict=True):
        text += f"{word}, {one} and {other} {verb} {theme.plural}. "
    text += f"Which is {asked}'s in the end?"
    if source.random() < 0.2:
        text += "".join(
            f"\n({letter}) {thing}" for letter, thing in zip("ABCDE", start.values(), strict=False)
        )

    # Some solutions give only initials, and of those some leave out who swaps.
    initials = source.random() < 0.15
    silent, shown = (
        initials and source.random() < 0.4,
        {name: name[0] if initials else name for name in people},
    )
    action = verb + pick(["", f" {theme.plural}"])

    def line(lead: str, state: dict[str, str]) -> str:
        return (
            lead + ", ".join(f"{shown[person]}: {state[person]}" for person in people) + "." * (not initials)
        )

    steps = [line("" if initials else pick(["At the start: ", "At first: ", "To begin with: "]), start)]
    truth, written = dict(start), dict(start)
    for one, other in swaps:
        truth[one], truth[other] = truth[other], truth[one]
        taker = pick([each for each in people if each != other]) if source.random() < slip_rate else other
        working = f"{shown[one]} had {written[one]}, {shown[other]} had {written[other]}, now "
        written[one], written[taker] = written[taker], written[one]
        working += f"{shown[one]}: {written[one]}, {shown[other]}: {written[other]}{SO}"
        # A small model gets a swap right when it shows its working, and often wrong when it doesn't.
        lead = working * (source.random() < 0.7) + f"{shown[one]} and {shown[other]} {action}: " * (
            not silent
        )
        steps.append(line(lead, written))
    ending = pick(["In the end", "At the end", f"At the end of the {pick(['day', 'party', 'evening'])}"])
    steps.append(
        f"{ending}, {asked} {theme.has.format(written[asked])}. So the answer is \\boxed{{{written[asked]}}}"
    )
    return Problem(text, truth[asked], "\n".join(steps))
