"""The worker process that compares answers with math-verify."""

import json
import logging
import math
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import math_verify.parser
import sympy
from latex2sympy2_extended import latex2sympy2
from math_verify import parse, verify
from sympy.parsing import sympy_parser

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
    """Small decimals must agree to 0.1%, and small exact numbers exactly."""
    ours, theirs = sorted(_numbers(gold)), sorted(_numbers(found))
    if len(ours) != len(theirs):
        return True
    rounded = any(isinstance(v, sympy.Basic | sympy.MatrixBase) and v.has(sympy.Float) for v in (gold, found))
    tolerance = 1e-3 if rounded else 1e-25
    return all(
        abs(a) >= _SMALL or abs(a - b) <= tolerance * abs(a) for a, b in zip(ours, theirs, strict=True)
    )


def _numbers(value: Any) -> list[Any]:
    """The real numbers that make up an answer, which may be a tuple, set, matrix or equation."""
    if isinstance(value, sympy.MatrixBase):
        return [number for entry in value for number in _numbers(entry)]
    if isinstance(value, sympy.Rel) and not (value.lhs.is_Symbol or value.rhs.is_Symbol):
        return []  # Its terms may have moved from one side to the other.
    if isinstance(value, sympy.Expr):
        number = value.doit().evalf(30) if value.is_number else value
        return [number] if number.is_comparable else []
    return [number for part in getattr(value, "args", ()) for number in _numbers(part)]


def forbid_eval() -> None:
    """math-verify has SymPy read numbers, names and plain arithmetic, and SymPy reads text with `eval`."""

    def read_atom(text: str, **_: Any) -> Any:
        if text.isidentifier():
            return sympy.Symbol(text)
        return sympy.Integer(int(text)) if text.lstrip("+-").isdecimal() else sympy.Float(text)

    def read_arithmetic(text: str) -> Any:
        """It comes with its sentence's full stop, and with powers as Python writes them."""
        text = re.sub(r"\.(?!\d)", "", text)
        return latex2sympy2.latex2sympy(
            re.sub(r"\*\*\s*([-+]?[\d.]+|\([^()]*\))", r"^{\1}", text).replace("**", "^")
        )

    sympy_parser.parse_expr, math_verify.parser.parse_expr_cached = read_atom, read_arithmetic


def serve(seconds: float) -> None:
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with suppress(ValueError):  # macOS doesn't allow the limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    forbid_eval()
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
