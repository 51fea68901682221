"""Shares a stream of rollouts among the replicas' schedulers. Host code: no tensors, no clock."""

from collections.abc import Iterator, Sequence

from stepwiser_jax.sampling.scheduler import Row, Scheduler, Setup

_QUEUE = 256
"""The most rollouts that wait for one replica: 16 cuts of 16."""


class Dispatcher:
    """The emptiest replica takes the next prompt, and with it the requests for its prefixes that follow."""

    def __init__(self, replicas: Sequence[Scheduler], rows: Iterator[Row | None]) -> None:
        self._replicas, self._rows = replicas, rows
        self._home = replicas[0]
        self._prompt: list[int] = []

    def fill(self) -> list[Setup]:
        """Admits rows until no replica has both room and work. Returns what each must do first."""
        setups = {replica: Setup() for replica in self._replicas}
        for replica in setups:
            replica.grow()
        hungry = list(setups)
        while hungry:
            replica = min(hungry, key=lambda replica: len(replica.running))
            full = len(replica.running) == replica.rows
            if full or not self._supply(replica) or not replica.admit(setups[replica]):
                hungry.remove(replica)
        return list(setups.values())

    def _supply(self, replica: Scheduler) -> bool:
        while not replica.waiting and (row := next(self._rows, None)):
            prompt = list(row.request.prompt)
            if self._prompt[: len(prompt)] != prompt or len(self._home.waiting) >= _QUEUE:
                self._home, self._prompt = replica, prompt
            self._home.waiting.append(row)
        # A second prefill costs less than rows that stand idle.
        busiest = max(self._replicas, key=lambda other: len(other.running) + len(other.waiting))
        if not replica.waiting and len(busiest.running) + len(busiest.waiting) > busiest.rows:
            replica.waiting.append(busiest.waiting.pop())
        return bool(replica.waiting)
