"""Reads a formula into SymPy without running it, where SymPy's own `parse_expr` would call `eval`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]

_LARGEST_EXPONENT = 1000
_CONSTANTS = {"E": sympy.E, "I": sympy.I, "pi": sympy.pi}
_CIRCULAR = ("sin", "cos", "tan", "cot", "sec", "csc")
_FUNCTIONS = {
    name: getattr(sympy, name)
    for name in (
        "exp",
        "log",
        "ln",
        "sqrt",
        "Abs",
        *(f"{a}{f}{h}" for f in _CIRCULAR for a in ("", "a") for h in ("", "h")),
    )
} | {"abs": sympy.Abs}


def _power(base: Any, exponent: Any) -> Any:
    if exponent.is_Number and abs(exponent) > _LARGEST_EXPONENT:
        raise ValueError("The exponent is too large.")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def read_formula(text: str, local_dict: Mapping[str, Any] | None = None) -> Any:
    """Takes numbers, symbols, `+ - * / **` and the elementary functions. Anything else raises."""
    names = _CONSTANTS | dict(local_dict or {})

    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if type(value) in (int, float):
                return sympy.Number(value)
            case ast.Name(name):
                return names.get(name, sympy.Symbol(name))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](build(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](build(left), build(right))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(build, arguments))
        raise ValueError(f"A formula cannot hold {ast.unparse(node)}.")

    if "#" in text:  # A scorer that counts the numbers in the text would count those of a comment.
        raise ValueError("A formula cannot hold a comment.")
    return build(ast.parse(text.strip(), mode="eval").body)


def read_arithmetic(text: str) -> Any:
    """Takes only whole numbers and `+ - * /`. A scorer that counts the numbers would miss 0xA4, 164e0 or x/x."""
    if not re.fullmatch(r"[0-9\s()+\-*/]*", text) or "**" in text:
        raise ValueError("Arithmetic can hold only whole numbers, brackets and + - * /.")
    return read_formula(text)
