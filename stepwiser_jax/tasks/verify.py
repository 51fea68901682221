"""The worker process that compares answers with math-verify."""

import json
import logging
import math
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import sympy
from math_verify import parse, verify

from stepwiser_jax.tasks.task import Grade

_MEMORY_BYTES = 2 << 30
# math-verify rounds to 6 decimals and drops differences under 1e-15, so small numbers all look alike to it.
_SMALL = 1e-3


def compare(answer: str, text: str, boxed: bool) -> Grade:
    """`text` is the contents of a box or, if not `boxed`, a whole response."""
    gold = parse(f"\\boxed{{{answer}}}", parsing_timeout=None)
    found = parse(f"\\boxed{{{text}}}" if boxed else text, parsing_timeout=None)
    if not found and not boxed:
        return Grade("no_answer")
    same = verify(gold, found, timeout_seconds=None) and _small_numbers_agree(gold[0], found[0])
    return Grade("correct" if same else "incorrect", text if boxed else str(found[-1]))


def _small_numbers_agree(gold: Any, found: Any) -> bool:
    ours, theirs = (sorted(_small_numbers(value), key=abs) for value in (gold, found))
    return (
        len(ours) == len(theirs)
        and all(abs(abs(a) - abs(b)) <= 1e-3 * abs(a) for a, b in zip(ours, theirs, strict=True))
        and abs(sum(ours) - sum(theirs)) <= 1e-3 * sum(map(abs, ours))
    )


def _small_numbers(value: Any) -> list[Any]:
    """The non-zero numbers under `_SMALL` in an answer, which may be a tuple, set, matrix or equation."""
    if isinstance(value, sympy.MatrixBase):
        return [number for entry in value for number in _small_numbers(entry)]
    if isinstance(value, sympy.Equality):
        return _small_numbers(value.rhs)
    if isinstance(value, sympy.Expr) and value.is_number:
        # math-verify lets 0.05% equal 0.05, and marks a percentage with an unevaluated 1/100.
        if value.has(sympy.UnevaluatedExpr):
            return []
        number = value.evalf(30)
        return [number] if number.is_comparable and 0 < abs(number) < _SMALL * 0.999 else []
    return [number for part in getattr(value, "args", ()) for number in _small_numbers(part)]


def serve(seconds: float) -> None:
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with suppress(ValueError):  # macOS doesn't allow the limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    compare("1", "\\frac{2}{2}", boxed=True)  # Loads the parser, off the clock.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.alarm(math.ceil(seconds) + 5)  # Ends a stuck worker whose parent was killed.
        try:
            reply = compare(**json.loads(line))
        except (MemoryError, RecursionError):
            reply = Grade("timed_out")
        signal.alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
