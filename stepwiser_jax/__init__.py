"""Train and use step-level judges of reasoning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepwiser_jax.judging.judge import Judge
    from stepwiser_jax.runtime.errors import UserError
    from stepwiser_jax.tasks.task import Grade, Problem, Task, WorkedCheck

__all__ = ["Grade", "Judge", "Problem", "Task", "UserError", "WorkedCheck"]

# Imported on first use: checker workers and --help must not load JAX.
_HOMES = dict.fromkeys(__all__, "tasks.task") | {"Judge": "judging.judge", "UserError": "runtime.errors"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
