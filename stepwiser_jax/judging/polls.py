"""How often a judge is asked each question: several times for a majority, and a greedy judge only once."""

from collections.abc import Mapping
from dataclasses import dataclass

from stepwiser_jax.judging.interface import Key, Reply


@dataclass
class _Poll:
    askers: list[Key]
    votes: dict[Key, Reply | None]
    """By ballot."""


class Polls:
    """Turns prompts into ballots for the judge, and gathers its votes for each prompt."""

    def __init__(self, temperature: float, votes: int) -> None:
        self._greedy, self._votes = not temperature, votes if temperature else 1
        self._polls: dict[Key, _Poll] = {}
        self._questions: dict[Key, Key] = {}

    def open(self, prompts: Mapping[Key, list[int]]) -> dict[Key, list[int]]:
        """The ballots that these prompts add."""
        ballots: dict[Key, list[int]] = {}
        for key, prompt in prompts.items():
            # Solutions to one problem often start alike, and a greedy judge would repeat itself.
            question = tuple(prompt) if self._greedy else key
            if question not in self._polls:
                keys = [key] if self._votes == 1 else [(*key, vote) for vote in range(self._votes)]
                self._polls[question] = _Poll([], dict.fromkeys(keys))
                self._questions |= dict.fromkeys(keys, question)
                ballots |= dict.fromkeys(keys, prompt)
            self._polls[question].askers.append(key)
        return ballots

    def cast(self, ballot: Key, vote: Reply) -> dict[Key, list[Reply]]:
        """All the votes on each prompt for which this was the last."""
        question = self._questions.pop(ballot)
        poll = self._polls[question]
        poll.votes[ballot] = vote
        if len(votes := list(filter(None, poll.votes.values()))) < self._votes:
            return {}
        del self._polls[question]
        return dict.fromkeys(poll.askers, votes)
