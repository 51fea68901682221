"""Decides which rollouts one replica runs and which pages they use. Host code: no tensors, no clock."""

from collections import deque
from dataclasses import dataclass, field

from stepwiser_jax.sampling.pages import Page, PagePool
from stepwiser_jax.sampling.requests import Request


@dataclass(eq=False, slots=True)
class Row:
    """A rollout in progress. The cache holds all its tokens but the last, which the next step reads."""

    request: Request
    seed: int
    tokens: list[int]
    """The prompt, then what has been drawn."""
    logprobs: list[float] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    trunk: int = 0
    """How many of its pages are full of prompt, and so may be shared."""

    @property
    def budget(self) -> int:
        return self.request.max_tokens - len(self.logprobs)


@dataclass
class Setup:
    """What the device must do before newly admitted rows can decode, in this order."""

    prefills: list[list[Page]] = field(default_factory=list)
    """Each is a page to compute, preceded by its ancestors."""
    copies: list[tuple[Page, Page]] = field(default_factory=list)
    """A shared, partly filled page, and the page in which one rollout continues it."""


class Scheduler:
    def __init__(self, rows: int, pages: int, page_size: int) -> None:
        self.rows, self.pool = rows, PagePool(pages, page_size)
        self.running: list[Row] = []
        self.waiting: deque[Row] = deque()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)

    def grow(self) -> None:
        """Gives every running row room for a burst of decoding.

        When the cache is full the youngest row goes back to wait, and is recomputed later.
        """
        index = 0
        while index < len(self.running):
            row = self.running[index]
            if (short := self._pages_for_burst(row) - len(row.pages)) <= self.pool.available:
                row.pages += [self.pool.allocate() for _ in range(short)]
                index += 1
            else:
                self.waiting.appendleft(self.running[-1])
                self.retire(self.running[-1])

    def admit(self, setup: Setup) -> bool:
        """Starts the first waiting row, if there is room for it."""
        row = self.waiting[0]
        known = row.tokens[:-1]
        pages, prompt_pages = self.pool.match(known), self.pages_for(len(known))
        row.trunk = len(known) // self.pool.page_size
        own = self._pages_for_burst(row) - row.trunk
        # A spare page for each running row keeps admission from evicting at once what it has just let in.
        if prompt_pages - len(pages) + own + len(self.running) > self.pool.available:
            self.pool.release(pages)
            return False
        while len(pages) < prompt_pages:
            pages.append(self.pool.allocate())
            setup.prefills.append(pages.copy())
        self.pool.publish(pages, known)
        row.pages = pages[: row.trunk] + [self.pool.allocate() for _ in range(own)]
        if prompt_pages > row.trunk:
            setup.copies.append((pages[-1], row.pages[row.trunk]))
        self.running.append(self.waiting.popleft())
        return True

    def settle(self, setup: Setup) -> None:
        """Lets go of the pages that were held only to be copied."""
        self.pool.release([source for source, _ in setup.copies])

    def retire(self, row: Row) -> None:
        """Frees a row's place. Its pages stay findable, so a prompt that continues it reuses them."""
        self.pool.publish(row.pages, row.tokens[:-1])
        self.pool.release(row.pages)
        self.running.remove(row)
        row.pages = []

    def cache_use(self) -> tuple[int, int]:
        size = self.pool.page_size
        trunks = {page for row in self.running for page in row.pages[: row.trunk]}
        # The end of a prompt, which each rollout copies, counts as held but not as live.
        own = sum(min(len(row.logprobs), len(row.tokens) - 1 - row.trunk * size) for row in self.running)
        return (self.pool.capacity - self.pool.available) * size, len(trunks) * size + own

    def _pages_for_burst(self, row: Row) -> int:
        return self.pages_for(len(row.tokens) - 1 + min(row.budget, self.pool.page_size))


def share_trunks(rows: list[Row], width: int) -> list[list[tuple[int, int]]]:
    """Groups up to `width` rows that start with the same pages, so that attention reads those once.

    Each group lists (index of the row, how many pages it shares with the group's first row).
    """
    trunks = [[page.slot for page in row.pages[: row.trunk]] for row in rows]
    groups: list[list[tuple[int, int]]] = []
    first: list[int] = []
    for index in sorted(range(len(rows)), key=trunks.__getitem__, reverse=True):
        trunk = trunks[index]
        shared = sum(a == b for a, b in zip(first, trunk, strict=False))
        if 2 * shared > len(trunk) and len(groups[-1]) < width:
            groups[-1].append((index, shared))
        else:
            groups.append([(index, len(trunk))])
            first = trunk
    return [group for group in groups if len(group) > 1]
