"""For judges that reply to one step at a time: which prompts to send next, and the majority of their replies."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Generic, TypeVar

from stepwiser_jax.judging.interface import Decoding, Key, Query, Reply

P = TypeVar("P", bound=Hashable)


class StepQueue(Generic[P]):
    """Send `start()`, then what `receive` gives for each reply, ahead of the rest: it finds its prefix cached.

    Each query has a prompt for each wanted step, up to the first that doesn't fit.
    """

    def __init__(self, queries: Sequence[Query], prompts: Sequence[Sequence[P]], decoding: Decoding) -> None:
        self._queries, self._prompts = queries, prompts
        self._greedy, self._votes = not decoding.temperature, decoding.votes if decoding.temperature else 1
        self._replies: list[list[Reply | None]] = [[] for _ in queries]  # None while a step is being judged.
        self._finished = [index for index, each in enumerate(self._prompts) if not each]
        # A request is a prompt with its votes, and the steps that wait for them.
        self._request_of: dict[Key, Hashable] = {}
        self._drawn: dict[Hashable, dict[Key, Reply | None]] = {}
        self._waiting: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)

    def start(self) -> dict[Key, P]:
        sent: dict[Key, P] = {}
        for index, query in enumerate(self._queries):
            sent |= self._send(index, query.at_least)
        return sent

    def receive(self, key: Key, vote: Reply) -> dict[Key, P]:
        drawn = self._drawn[request := self._request_of.pop(key)]
        drawn[key] = vote
        if not all(drawn.values()):
            return {}
        reply, sent = majority(list(filter(None, self._drawn.pop(request).values()))), dict[Key, P]()
        for index, at in self._waiting.pop(request):
            (replies := self._replies[index])[at] = reply
            if all(each and each.verdict for each in replies):
                sent |= self._send(index, 1)
            if all(replies):
                self._finished.append(index)
        return sent

    def finished(self) -> Iterator[tuple[int, list[Reply]]]:
        while self._finished:
            index = self._finished.pop()
            yield index, list(filter(None, self._replies[index]))

    def _send(self, index: int, count: int | None) -> dict[Key, P]:
        query, prompts, sent = self._queries[index], self._prompts[index], dict[Key, P]()
        for at in range(len(self._replies[index]), len(prompts))[:count]:
            key = query.key if query.last_only else (*query.key, at)
            # Solutions to one problem often start alike, and a greedy judge would repeat itself.
            if (request := prompts[at] if self._greedy else key) not in self._drawn:
                keys = [key] if self._votes == 1 else [(*key, vote) for vote in range(self._votes)]
                self._drawn[request] = dict.fromkeys(keys)
                self._request_of |= dict.fromkeys(keys, request)
                sent |= dict.fromkeys(keys, prompts[at])
            self._waiting[request].append((index, at))
            self._replies[index].append(None)
        return sent


def majority(replies: Sequence[Reply]) -> Reply:
    """The first reply on the winning side, with the mean score of all that have a verdict. That breaks a tie.

    Among several votes, one that has no score counts as 0 or 1.
    """
    if len(replies) == 1 or not (cast := [reply for reply in replies if reply.verdict is not None]):
        return replies[0]
    score = fmean(bool(reply.verdict) if reply.score is None else reply.score for reply in cast)
    lead = sum(1 if reply.verdict else -1 for reply in cast)
    verdict = lead > 0 if lead else score >= 0.5
    return replace(next(reply for reply in cast if reply.verdict == verdict), score=score)
