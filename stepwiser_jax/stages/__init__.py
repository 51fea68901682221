"""The stages. Each module has `inputs(flow)`, which gives a frozen dataclass that meets `Inputs`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from stepwiser_jax.runtime.hashing import fingerprint
from stepwiser_jax.store.folders import Folder
from stepwiser_jax.tasks.task import Task

T = TypeVar("T")


class Inputs(Protocol):
    """All that a stage's results rest on. Its fields are the fingerprint, less the keys in an optional `unused`."""

    @property
    def code(self) -> int:
        """Raised when the stage's results were wrong, or change by more than rounding."""

    def run(self, folder: Folder) -> dict[str, Any]:
        """Does what `folder` lacks, and returns the summary. All hosts call it together."""


@dataclass(frozen=True)
class Checker:
    task: Task
    check_seconds: float


class Hashed(list[T]):
    """A long list, for which a hash of each item's `key` stands in the fingerprint."""

    def __init__(self, items: Iterable[T], key: Callable[[T], Any]) -> None:
        super().__init__(items)
        self.identity = fingerprint(list(map(key, self)))
