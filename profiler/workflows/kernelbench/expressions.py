"""Arithmetic and literals from users' files. They are parsed, and never evaluated by Python."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

from ...core.errors import ProfilerError, quoted

_LONGEST, _LARGEST = 2000, 1e30
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_value(text: str) -> Any:
    """Numbers with + - * / // % **, strings, booleans, None, and tuples and lists of those."""
    try:
        if len(text) > _LONGEST:
            raise ValueError
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise ProfilerError(
            f"{quoted(text)} is not plain arithmetic or a literal, such as 2 * 64 or (128, [64])."
        ) from None


def parse_number(text: str) -> float:
    value = parse_value(text)
    if type(value) not in (int, float) or value < 0:
        raise ProfilerError(f"{quoted(text)} is not a number of 0 or more.")
    return float(value)


def parse_arguments(text: str) -> tuple[Any, ...]:
    value = parse_value(text) if text.strip() else ()
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bool | None):
        return node.value
    if isinstance(node, ast.Name) and node.id.lower() in _WORDS:
        return _WORDS[node.id.lower()]
    if isinstance(node, ast.Tuple | ast.List):
        items = list(map(_value, node.elts))
        return items if isinstance(node, ast.List) else tuple(items)
    return _number(node)


def _number(node: ast.expr) -> float:
    value: object = None
    if isinstance(node, ast.Constant):
        value = node.value
    elif isinstance(node, ast.UnaryOp) and type(node.op) in _ARITHMETIC:
        value = _ARITHMETIC[type(node.op)](_number(node.operand))
    elif isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _number(node.left), _number(node.right)
        if not isinstance(node.op, ast.Pow) or abs(right) <= 100:
            value = _ARITHMETIC[type(node.op)](left, right)
    if not isinstance(value, int | float) or abs(value) > _LARGEST or not math.isfinite(value):
        raise ValueError
    return value
