"""Compares formulas with math-verify, and confirms each match with numbers. It runs in a worker process."""

import functools
import logging
import random
import re
from contextlib import suppress
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy2, normalize_latex
from math_verify import verify
from sympy.core.function import AppliedUndef
from sympy.parsing import sympy_parser

from stepwiser_jax.tasks.matching import Matcher, rounds_to

_DIGITS = 60
_NORMALISATION = NormalizationConfig(malformed_operators=True, boxed="none")
_E_NOTATION = re.compile(r"(?<![\w.^_])(\d+\.?\d*)e([-+]?\d+)(?![\w.^])")
_IGNORED = re.compile(r"\w'+|(?<![\w^{])\d+_\{?\w+")
"""Primes, and the subscripts of numbers, which the parser drops."""
_FACTOR = re.compile(r"(\\[a-zA-Z]+)|(?<![_^])([a-ei-z])(?=\([^(),]*[-+][^(),]*\))")


def start() -> Any:
    """Prepares this process, and returns the function that compares two answers."""
    logging.disable(logging.CRITICAL)
    sympy_parser.parse_expr = _read_atom
    same_formula("x+1", "\\frac{2x+2}{2}")  # Loads the parser, off the clock.
    return Matcher(same_formula).agree


def _read_atom(text: str, **_: Any) -> Any:
    """In place of SymPy's reader of text, which calls `eval`."""
    return sympy.Symbol(text) if text.isidentifier() else sympy.Rational(text)


class _Parser(latex2sympy2._Latex2Sympy):
    """math-verify's parser, but decimals are exact and 3(4) is a product. Mixed numbers are rewritten before."""

    def parse_number(self, text: str) -> Any:
        return sympy.Rational(text.replace(",", ""))

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        factors = [self.convert_postfix(each) for each in arr[i:]]
        if len(factors) > 1 and not all(
            isinstance(each, sympy.Expr) and not each.is_Matrix for each in factors
        ):
            return super().convert_postfix_list(arr, i)
        return functools.reduce(self.mul_flat, factors)


@functools.lru_cache(256)
def _parse(text: str, euler: bool) -> Any:
    text = text if euler else _E_NOTATION.sub(r"(\1\\cdot 10^{\2})", text)
    text = _FACTOR.sub(lambda match: match[1] or f"{match[2]}\\cdot", text).replace("°", "^\\circ")
    if not re.search(
        r"\\int|\\frac\{d\w?\}\{d", text
    ):  # The parser reads any d before a letter as a differential.
        text = re.sub(r"(\\[a-zA-Z]+)|d(?= ?[a-zA-Z\\])", lambda match: match[1] or "{d}", text)
    text = re.sub(r"(?<!\d)\.(?=\d)", "0.", text).replace(",", ", ")
    config = latex2sympy2.ConversionConfig(lowercase_symbols=False)
    parsed = _Parser(is_real=True, convert_degrees=True, config=config).parse(
        normalize_latex(text, _NORMALISATION)
    )
    unit = sympy.Symbol("i", real=True)
    meanings = {unit: sympy.I} if unit in parsed.free_symbols else {}
    for root in parsed.atoms(sympy.Pow):
        if root.exp.is_Rational and root.exp.p == 1 and root.exp.q % 2 and root.base.is_negative:
            meanings[root] = -((-root.base) ** root.exp)  # The real root, where SymPy takes a complex one.
    return parsed.xreplace(meanings)


def same_formula(gold: str, given: str) -> bool:
    texts = f"{gold} {given}"
    if set(_IGNORED.findall(gold)) != set(_IGNORED.findall(given)):
        return False
    euler = bool(re.search(r"(?<![a-z\\])e(?![a-z])", _E_NOTATION.sub("", texts)))  # Is 2e-1 a difference?
    try:
        return _same(_parse(gold, euler), _parse(given, euler), texts)
    except (MemoryError, RecursionError):
        raise
    except Exception:  # The parser raises nothing narrower, and SymPy nearly anything.
        return False


def _same(gold: Any, given: Any, texts: str) -> bool:
    if gold.is_Matrix or given.is_Matrix:
        gold, given = (sympy.Matrix(each.doit()) for each in (gold, given))
        return gold.shape == given.shape and all(
            _same(*pair, texts) for pair in zip(gold, given, strict=True)
        )
    if isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr):
        return _same_value(gold, given, texts)
    if (wanted := _as_set(gold)) and (found := _as_set(given)):
        variables = {wanted[0], found[0]} - {None}
        if len(variables) < 2 and _same_set(wanted[1], found[1], texts):
            return True
    ours, theirs = (each.args if isinstance(each, sympy.And) else (each,) for each in (gold, given))
    return (
        len(ours) == len(theirs)
        and all(isinstance(each, sympy.Rel) for each in (*ours, *theirs))
        and all(any(_same_relation(one, other, texts) for other in theirs) for one in ours)
    )


def _same_value(gold: Any, given: Any, texts: str) -> bool:
    """math-verify rounds numbers, so constants are compared here, and it is asked only if a difference is zero."""
    gold, given = gold.doit(), given.doit()
    if gold.has(sympy.nan, sympy.zoo):
        return False
    if gold == given or sympy.oo in (abs(gold), abs(given)):
        return bool(gold == given)
    if gold.is_number and given.is_number:
        return _same_number(gold, given, texts)
    if not all(_same_number(one, other, texts) for one, other in _samples(gold, given)):
        return False
    gold, given = _positive(gold, given)
    return bool(verify(sympy.S.Zero, gold - given, timeout_seconds=None))


def _same_number(gold: Any, given: Any, texts: str) -> bool:
    gap = gold - given
    if not gap.is_Rational:
        # Terms may cancel to many places, so the precision grows until the gap has digits of its own.
        with suppress(sympy.PrecisionExhausted):
            return bool(gap.evalf(15, maxn=_DIGITS * 10, strict=True) == 0) or rounds_to(
                gold.evalf(_DIGITS), given.evalf(_DIGITS), texts
            )
        return bool(abs(gap.evalf(15, maxn=_DIGITS * 10)) * 10**_DIGITS <= (abs(gold.evalf()) or 1))
    return bool(gap == 0) or rounds_to(gold, given, texts)


def _samples(*formulas: Any) -> list[list[Any]]:
    """Their values at a few points, where all have one."""
    unknowns = sorted(
        set().union(*(each.free_symbols | each.atoms(AppliedUndef) for each in formulas)), key=str
    )
    source, samples = random.Random(0), []
    for _ in range(2):
        point = {each: sympy.Rational(source.randrange(102, 400), 101) for each in unknowns}
        with suppress(TypeError, ValueError):
            values = [each.xreplace(point) for each in formulas]
            if all(
                each.is_number and not each.has(sympy.Sum, sympy.Product) and each.evalf().is_finite
                for each in values
            ):
                samples.append(values)
    return samples


def _positive(*formulas: Any) -> list[Any]:
    """Variables under a root or a logarithm are taken to be positive, as in √(1/n) = 1/√n."""
    if any(each.has(sympy.Abs) for each in formulas):
        return list(formulas)
    inner = [
        power.base for each in formulas for power in each.atoms(sympy.Pow) if power.exp.is_integer is False
    ]
    inner += [log.args[0] for each in formulas for log in each.atoms(sympy.log)]
    signs = {each: sympy.Symbol(each.name, positive=True) for each in inner if each.is_Symbol}
    return [each.xreplace(signs) for each in formulas]


def _same_relation(gold: Any, given: Any, texts: str) -> bool:
    """One is a multiple of the other or, for equations in several variables, they have the same solutions."""
    gold, given = (each.reversed if each.rel_op in ("<", "<=") else each for each in (gold, given))
    ours, theirs = ((each.lhs - each.rhs).doit() for each in (gold, given))
    if gold.rel_op != given.rel_op or ours.free_symbols != theirs.free_symbols:
        return False
    for one, other in _samples(ours, theirs)[:1]:
        ratio = sympy.simplify(one / other)
        if ratio.is_finite and ratio != 0 and (ratio.is_positive or gold.rel_op in ("==", "!=")):  # noqa: SIM102
            if any(_same_value(ours, factor * theirs, texts) for factor in {ratio, sympy.sign(ratio)}):
                return True
    if gold.rel_op != "==" or len(ours.free_symbols) < 2:
        return _same_value(ours, theirs, texts)
    variable = max(ours.free_symbols, key=str)
    roots = [sympy.solve(each, variable) for each in (ours, theirs)]
    return len(roots[0]) == len(roots[1]) > 0 and all(
        any(_same_value(one, other, texts) for other in roots[1]) for one in roots[0]
    )


def _as_set(value: Any) -> tuple[Any, Any] | None:
    """The variable, if any, and the numbers that a set or solved inequalities allow."""
    if isinstance(value, sympy.Eq) and isinstance(value.rhs, sympy.Set):
        return value.lhs, value.rhs.doit()
    parts = value.args if isinstance(value, sympy.FiniteSet) else (value,)
    if not (relations := value.atoms(sympy.Rel)):
        listed = isinstance(value, sympy.FiniteSet) and all(isinstance(each, sympy.Set) for each in parts)
        return (
            (None, sympy.Union(*parts) if listed else value.doit()) if isinstance(value, sympy.Set) else None
        )
    solved = all(
        any(a.is_Symbol and b.is_number for a, b in (each.args, each.args[::-1])) for each in relations
    )
    if not solved or len(value.free_symbols) != 1:
        return None
    sets = [each.doit().as_set() for each in parts]
    common = sympy.Intersection(*sets)  # Conditions that can't all hold are alternatives.
    return next(iter(value.free_symbols)), sympy.Union(*sets) if common.is_empty else common


def _same_set(gold: Any, given: Any, texts: str) -> bool:
    if gold == given:
        return not gold.is_empty
    if isinstance(gold, sympy.Interval) and isinstance(given, sympy.Interval):
        ends = zip(gold.args[:2], given.args[:2], strict=True)
        return gold.args[2:] == given.args[2:] and all(_same_value(*pair, texts) for pair in ends)
    return (
        isinstance(gold, sympy.Union)
        and isinstance(given, sympy.Union)
        and len(gold.args) == len(given.args)
        and all(any(_same_set(one, other, texts) for other in given.args) for one in gold.args)
    )
