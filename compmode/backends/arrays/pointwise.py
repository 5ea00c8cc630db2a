"""Goldens of elementwise ops, and of Python's operators."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from compmode.backends.arrays.library import Golden, Table, aliased, traits


def unary(function: Golden, inexact: bool = False) -> Golden:
    return traits("x", inexact=inexact)(lambda x: function(x))


def binary(function: Golden, inexact: bool = False) -> Golden:
    return traits("x", "y", inexact=inexact)(lambda x, y: function(x, y))


def _power(x: Tensor, y: Tensor) -> Tensor:
    # A whole exponent stays a number: the judge would round a tensor, and a negative base then has no power.
    is_whole = y.dim() == 0 and not y.is_complex() and float(y).is_integer()
    return x ** int(y) if is_whole and x.is_floating_point() else x**y


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    # In two steps, since both libraries round the quotient before they make it whole.
    return (x / y).floor() if x.is_floating_point() else x // y


def _whole(function: Golden) -> Golden:
    return unary(lambda x: function(x) if x.is_floating_point() else x)


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    if not x.is_floating_point():
        return x if decimals >= 0 else (x.double() / 10**-decimals).round().long() * 10**-decimals
    return (x * 10.0**decimals).round() / 10.0**decimals if decimals else x.round()


@traits("x", "y")
def _where(condition: Any, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(torch.as_tensor(condition) != 0, x, y)


@traits("x", "a_min", "a_max", "min", "max")
def _clip(x: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


def _same(x: Tensor, y: Tensor, equal_nan: bool) -> Tensor:
    return (x == y) | (x.isnan() & y.isnan()) if equal_nan else x == y


@traits("x", "y", inexact=True)
def _isclose(x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    near = ((x - y).abs() <= atol + rtol * y.abs()) & x.isfinite() & y.isfinite()
    return near | _same(x, y, equal_nan)


@traits("x", "y", inexact=True)
def _allclose(
    x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return _isclose(x, y, rtol, atol, equal_nan).all()


@traits("x", "y")
def _array_equal(x: Tensor, y: Tensor, equal_nan: bool = False) -> Tensor:
    return _same(x, y, equal_nan).all() if x.shape == y.shape else torch.tensor(False)


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return torch.logaddexp(*torch.broadcast_tensors(x, y))


_TRANSCENDENTAL = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh
    atanh erf erfc erfinv sigmoid reciprocal deg2rad rad2deg lgamma
"""
_UNARY = "negative square isnan isinf isfinite isposinf isneginf logical_not bitwise_not signbit"
_BINARY = """
    add subtract multiply remainder fmod maximum minimum fmax fmin not_equal less less_equal greater
    greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift
"""

GOLDENS = aliased(
    {
        **{name: unary(getattr(torch, name), inexact=True) for name in _TRANSCENDENTAL.split()},
        **{name: unary(getattr(torch, name)) for name in _UNARY.split()},
        **{name: binary(getattr(torch, name)) for name in _BINARY.split()},
        **{name: binary(getattr(torch, name), inexact=True) for name in ("divide", "atan2", "hypot")},
        **{name: _whole(getattr(torch, name)) for name in ("floor", "ceil", "trunc")},
        "abs": unary(lambda x: x if x.dtype == torch.bool else x.abs()),
        "sign": unary(lambda x: torch.where(x.isnan(), x, x.sgn())),
        "positive": unary(lambda x: x),
        "conj": unary(torch.conj_physical),
        "real": unary(lambda x: x.real),
        "imag": unary(lambda x: x.imag if x.is_complex() else torch.zeros_like(x)),
        "equal": binary(torch.eq),
        "power": binary(_power),
        "logaddexp": binary(_logaddexp, inexact=True),
        "divmod": binary(lambda x, y: (_floor_divide(x, y), x % y)),
        "floor_divide": binary(_floor_divide),
        "round": _round,
        "where": _where,
        "clip": _clip,
        "isclose": _isclose,
        "allclose": _allclose,
        "array_equal": _array_equal,
    },
    """
    arcsin=asin arccos=acos arctan=atan arcsinh=asinh arccosh=acosh arctanh=atanh arctan2=atan2 absolute=abs
    radians=deg2rad degrees=rad2deg true_divide=divide mod=remainder pow=power conjugate=conj around=round
    invert=bitwise_not bitwise_invert=bitwise_not left_shift=bitwise_left_shift
    right_shift=bitwise_right_shift
    """,
)

_OPERATORS = """
    add=add sub=subtract mul=multiply truediv=divide floordiv=floor_divide mod=remainder divmod=divmod
    pow=power matmul=matmul and=bitwise_and or=bitwise_or xor=bitwise_xor lshift=left_shift
    rshift=right_shift neg=negative pos=positive abs=abs invert=invert eq=equal ne=not_equal lt=less
    le=less_equal gt=greater ge=greater_equal
"""


def operators(functions: Table) -> dict[str, Golden]:
    """Each operator in its plain, in-place and reflected forms, of which an array type has some."""
    table = {}
    for operator, name in (pair.split("=") for pair in _OPERATORS.split()):
        golden = table[f"__{operator}__"] = table[f"__i{operator}__"] = functions[name]
        table[f"__r{operator}__"] = binary(lambda x, y, golden=golden: golden(y, x), inexact=name == "divide")
    return table


def gelu(x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def softplus(x: Tensor) -> Tensor:
    return _logaddexp(x, torch.zeros_like(x))


def _leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return torch.where(x >= 0, x, negative_slope * x)


ACTIVATIONS: dict[str, Golden] = {
    "relu": unary(torch.relu),
    "relu6": unary(lambda x: x.clamp(0, 6), inexact=True),
    "sigmoid": GOLDENS["sigmoid"],
    "silu": unary(lambda x: x * x.sigmoid(), inexact=True),
    "softplus": unary(softplus, inexact=True),
    "log_sigmoid": unary(lambda x: -softplus(-x), inexact=True),
    "mish": unary(lambda x: x * softplus(x).tanh(), inexact=True),
    "leaky_relu": traits("x", "negative_slope", inexact=True)(_leaky_relu),
    "hard_tanh": lambda x, min_val=-1.0, max_val=1.0: x.clamp(min_val, max_val),
    "hardswish": unary(lambda x: x * (x + 3).clamp(0, 6) / 6, inexact=True),
    "softsign": unary(lambda x: x / (1 + x.abs()), inexact=True),
}
