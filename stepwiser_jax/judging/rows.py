"""Deals examples into rows that are nearly full, since padding costs a forward pass as much as tokens do."""

import itertools
from collections.abc import Iterator, Sequence

from stepwiser_jax.training.packing import Batch, Example, pack, shared_start

ROW = 1024
"""Tokens, unless an example needs more. Products gain nothing from longer rows."""
_SHORTEST_ROW = 256


def row_length(tokens: int) -> int:
    """A power of 2, so that few programs are compiled."""
    return max(_SHORTEST_ROW, 1 << (tokens - 1).bit_length())


def fill_rows(examples: Sequence[Example]) -> Iterator[Batch]:
    """`examples` are sorted by their tokens, so that those that start alike are neighbours."""
    if not examples:
        return
    common = min(itertools.starmap(_shared, itertools.pairwise(examples)), default=0)
    waiting = sorted(_families(examples, common), key=lambda family: -family[0])
    while waiting:
        (size, members), *others = waiting
        room = row_length(max(ROW, common + size)) - common - size
        chosen = _closest_sum([each for each, _ in others], room)
        members = sorted(members + [at for index in chosen for at in others[index][1]])
        yield from pack(
            [examples[at] for at in members], row_length(common + size + sum(others[i][0] for i in chosen))
        )
        waiting = [family for index, family in enumerate(others) if index not in chosen]


def _shared(one: Example, other: Example) -> int:
    """A prompt's last token has a target of its own."""
    return shared_start(one.prompt[:-1], other.prompt[:-1])


def _families(examples: Sequence[Example], common: int) -> list[tuple[int, list[int]]]:
    """Neighbours that share a tenth of their tokens stay together. Gives their tokens past the `common` start of
    all, and their places."""
    families: list[tuple[int, list[int]]] = []
    for at, example in enumerate(examples):
        shared = _shared(examples[at - 1], example) if at else 0
        size, members = families[-1] if families else (0, [])
        grown = size + len(example) - shared
        if shared - common > len(example) / 10 and common + grown <= row_length(max(ROW, len(example))):
            families[-1] = grown, [*members, at]
        else:
            families.append((len(example) - common, [at]))
    return families


def _closest_sum(sizes: Sequence[int], room: int) -> set[int]:
    """The places of the sizes whose sum comes closest to `room` from below, with early ones preferred."""
    sums = [1]  # Bit n of sums[i] says whether some of the first i sizes add up to n.
    for size in sizes:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << size) & ((2 << room) - 1))
    left, chosen = sums[-1].bit_length() - 1, set()
    for at in reversed(range(len(sums) - 1)):
        if not sums[at] >> left & 1:
            chosen.add(at)
            left -= sizes[at]
    return chosen
