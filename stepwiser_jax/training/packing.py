"""Packs examples into rows of fixed length, storing a prefix that neighbours share only once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_OPEN_ROWS = 8
"""An example may go into any of this many latest rows."""


@dataclass(frozen=True)
class Example:
    """A prompt and a response. The other sequences hold a value for each token of the response."""

    prompt: Sequence[int]
    response: Sequence[int]
    trained: Sequence[bool] | bool = True
    restricted: Sequence[bool] | bool = False
    """Whether the token was drawn from among the choices only."""
    sampled_logprobs: Sequence[float] | float = 0.0
    """NaN for a token that is taught, and was not drawn."""
    advantage: Sequence[float] | float = 0.0
    targets: Sequence[int] | None = None
    """What to predict in place of each token, for a classifier."""

    def __len__(self) -> int:
        """Its last token is only a target, and takes no place in a row."""
        return len(self.prompt) + len(self.response) - 1

    @property
    def trained_tokens(self) -> int:
        return int(np.broadcast_to(self.trained, len(self.response)).sum())


class Batch(NamedTuple):
    """Arrays of one shape: [T] for a row, [B, T] for a batch. The last five describe each token's target."""

    tokens: Any
    positions: Any
    reach: Any
    """The index at which the tokens that attend to this one end."""
    targets: Any
    trained: Any
    restricted: Any
    sampled_logprobs: Any
    advantages: Any


def shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def empty_row(length: int) -> Batch:
    ints, flags, floats = (
        [np.zeros(length, dtype) for _ in range(3)] for dtype in (np.int32, bool, np.float32)
    )
    alone = np.arange(1, length + 1, dtype=np.int32)
    return Batch(ints[0], ints[1], alone, ints[2], flags[0], flags[1], floats[0], floats[1])


class _Row:
    def __init__(self, length: int) -> None:
        self.batch, self.used = empty_row(length), 0
        self._path = np.zeros(
            0, int
        )  # Where the latest prompt lies, less its last token, which has a target.

    def shared(self, prompt: np.ndarray) -> int:
        most = min(len(self._path), len(prompt) - 1)
        return int(np.argmin(np.append(self.batch.tokens[self._path[:most]] == prompt[:most], False)))

    def add(self, example: Example, shared: int) -> None:
        row, start, end = self.batch, self.used, self.used + len(example) - shared
        path = np.concatenate([self._path[:shared], np.arange(start, end)])
        row.tokens[start:end] = [*example.prompt, *example.response][shared:-1]
        row.positions[start:end] = np.arange(shared, len(example))
        row.reach[path] = end
        answer = slice(end - len(example.response), end)
        row.targets[answer], row.trained[answer] = example.targets or example.response, example.trained
        row.restricted[answer], row.advantages[answer] = example.restricted, example.advantage
        row.sampled_logprobs[answer] = example.sampled_logprobs
        self._path, self.used = path[: len(example.prompt) - 1], end


def pack(examples: Iterable[Example], length: int) -> list[Batch]:
    """Rows of `length` tokens. Each example goes to the row in which it takes the least room."""
    rows: list[_Row] = []
    for example in examples:
        if len(example) > length:
            raise ValueError(f"an example of {len(example)} tokens doesn't fit a row of {length}")
        prompt = np.asarray(example.prompt)
        options = [(row.shared(prompt), row) for row in rows[-_OPEN_ROWS:]]
        fitting = [(shared, row) for shared, row in options if row.used + len(example) - shared <= length]
        if not fitting:
            rows.append(_Row(length))
        shared, row = max(fitting, key=lambda option: option[0], default=(0, rows[-1]))
        row.add(example, shared)
    return [row.batch for row in rows]


def stack(rows: Sequence[Batch], size: int) -> Iterator[Batch]:
    """Micro-batches of `size` rows, the last one filled up with empty rows."""
    for start in range(0, len(rows), size):
        part = list(rows[start : start + size])
        part += [empty_row(len(part[0].tokens))] * (size - len(part))
        yield Batch(*map(np.stack, zip(*part, strict=True)))
