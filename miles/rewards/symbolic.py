"""Compares formulas with math-verify, which is given no part in finding answers or dropping units."""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]

from miles.rewards.notation import number

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time-outs are off.

_DEFAULT = math_verify.LatexExtractionConfig()
_NORMALIZATION = type(_DEFAULT.normalization_config)(malformed_operators=True, nits=True, boxed="none")
_EXTRACTION = [math_verify.LatexExtractionConfig(boxed_match_priority=-1, normalization_config=_NORMALIZATION)]
_FUNCTION = re.compile(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|cot|sec|csc|log|ln|exp)(?![a-zA-Z])")
_LONGEST_FORMULA = 1000
_DEEPEST_NESTING = 8  # The parser's time grows steeply with depth.
_MOST_DIGITS = 20_000


def equal(said: str, wanted: str) -> bool:
    """Whether two formulas are equal. One that cannot be parsed, or is too large to work out, equals nothing."""
    try:
        one, other = _parse(said), _parse(wanted)
        if one is None or other is None:
            return False
        if one == other:
            return True
        if not (_is_tractable(one) and _is_tractable(other)):
            return False
        if _is_number(one) and _is_number(other):
            return _same_number(_exact(one), _exact(other))
        # Simplifying the difference of 2^2005 and sin x cos x would take minutes.
        if (_is_number(one) and _varies(other)) or (_is_number(other) and _varies(one)):
            return False
        # math-verify's tolerances are absolute, so that by default all tiny numbers are equal.
        zeros = max(_leading_zeros(one), _leading_zeros(other))
        verify = functools.partial(
            math_verify.verify, float_rounding=max(6, zeros + 5), numeric_precision=15 + zeros, timeout_seconds=None
        )
        has_floats = one.has(sympy.Float) or other.has(sympy.Float)
        return bool(verify(other, one) or (has_floats and verify(_exact(other), _exact(one))))
    except Exception:  # sympy has no one kind of error for a formula that makes no sense.
        return False


def within(said: str, wanted: str, tolerance: Fraction) -> bool:
    """Whether both formulas are numbers, and less than `tolerance` apart."""
    try:
        one, other = _parse(said), _parse(wanted)
        if not all(_is_number(each) and _is_tractable(each) for each in (one, other)):
            return False
        return bool(abs((_exact(one) - _exact(other)).evalf(30)) < sympy.Rational(tolerance))
    except Exception:
        return False


@functools.lru_cache(maxsize=4096)
def _parse(formula: str) -> Any:
    if (value := number(formula)) is not None and ("." not in formula or value.denominator == 1):
        return sympy.Rational(value)
    if len(formula) > _LONGEST_FORMULA or _depth(formula) > _DEEPEST_NESTING:
        return None
    latex = _FUNCTION.sub(r"\\\1 ", formula.replace("**", "^"))
    latex = re.sub(r"\\?sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", latex)
    parsed = math_verify.parse(f"$${latex}$$", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None)
    if not parsed or parsed[0].has(sympy.nan, sympy.zoo):
        return None
    result = parsed[0].as_immutable() if isinstance(parsed[0], sympy.MatrixBase) else parsed[0]
    if isinstance(result, sympy.Expr) and [str(each) for each in result.free_symbols] == ["i"]:
        with sympy.evaluate(False):  # Its size is not known yet.
            return result.xreplace(dict.fromkeys(result.free_symbols, sympy.I))
    return result


def _depth(formula: str) -> int:
    depth = deepest = 0
    for character in formula:
        depth = max(0, depth + (character in "([{") - (character in ")]}"))
        deepest = max(deepest, depth)
    return deepest


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and bool(value.is_number)


def _varies(value: Any) -> bool:
    """Whether it is a formula whose value plainly depends on its symbols."""
    if not isinstance(value, sympy.Expr) or value.is_Matrix:
        return False
    symbols = sorted(value.free_symbols, key=str)
    points = ({symbol: start / (place + 1) for place, symbol in enumerate(symbols)} for start in (0.37, 0.83))
    one, other = (value.evalf(30, subs=point) for point in points)
    if not all(_is_number(each) and each.is_finite for each in (one, other)):
        return False
    return bool(abs(one - other) > 1e-9 * (1 + abs(one)))


def _exact(value: Any) -> Any:
    """With each decimal as the fraction that it spells."""
    return value.xreplace({each: sympy.Rational(str(each)) for each in value.atoms(sympy.Float)})


def _same_number(one: Any, other: Any) -> bool:
    one, other = one.doit(), other.doit()
    if one == other:
        return one not in (sympy.nan, sympy.zoo)
    if (one.is_Rational and other.is_Rational) or not (one.is_finite and other.is_finite):
        return False
    size = max(abs(one.evalf(30)), abs(other.evalf(30)))
    if abs((one - other).evalf(30)) > size * 1e-20 and one != 0 and other != 0:
        return False
    return bool(sympy.simplify(one - other) == 0 or (one - other).equals(0))


def _is_tractable(value: Any) -> bool:
    """Whether no power or factorial in it is huge. Inner parts come first, so that each is safe to evaluate."""
    for part in sympy.postorder_traversal(value):
        is_power = isinstance(part, sympy.Pow) and _is_number(part.exp) and part.exp.is_finite
        if is_power and abs(part.exp.evalf()) * _growth(part.base) > _MOST_DIGITS:
            return False
        is_factorial = isinstance(part, sympy.factorial | sympy.binomial | sympy.gamma)
        if is_factorial and any(_is_number(each) and abs(each.evalf()) > _MOST_DIGITS / 4 for each in part.args):
            return False
    return True


def _growth(base: Any) -> Any:
    """Roughly how many digits each further power of `base` adds. A sum of symbols is multiplied out."""
    if not _is_number(base):
        return 0 if base.is_Symbol else 100
    size = abs(base.evalf())
    return abs(sympy.log(size, 10).evalf()) if size and size.is_finite else 0


def _leading_zeros(value: Any) -> int:
    """How many zeros follow the point in the smallest number in it."""
    if not _is_number(value):
        return max(map(_leading_zeros, getattr(value, "args", ())), default=0)
    size = abs(value.evalf(chop=False))
    return int(-sympy.log(size, 10).evalf()) if size.is_Float and 0 < size < 1 else 0
