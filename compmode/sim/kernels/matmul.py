"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from compmode.sim.formats import as_operand
from compmode.sim.kernels import tiles


def _product(
    dot: tiles.Dot,
    ranks: tuple[int, int],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Any:
    if (
        (a.dim(), b.dim()) != ranks
        or not tiles.covered(a, b, bias)
        or (out is not None and out.dtype != a.dtype)
    ):
        return NotImplemented
    shape = (*a.shape[:-1], *b.shape[2:]) if b.dim() == 3 else (*a.shape[:-1], *b.shape[1:])
    if a.shape[-1] != b.shape[-min(2, b.dim())] or a.shape[:-2] != b.shape[:-2]:
        return NotImplemented
    if bias is not None and not (bias.shape == shape or (bias is not out and _broadcasts(bias, shape))):
        return NotImplemented
    a, b = as_operand(a), as_operand(b)
    total = dot(a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]).view(shape)
    if alpha != 1:
        total *= alpha
    # With beta 0 the bias is not read, so its NaNs must not spread.
    if bias is not None and beta != 0:
        total.add_(bias, alpha=beta)
    if out is None:
        return total.to(a.dtype)
    return (out if out.shape == shape else out.resize_(shape)).copy_(total)


def _broadcasts(bias: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
    return bias.dim() <= len(shape) and all(have in (1, want) for have, want in pairs)


def _kernel(
    dot: tiles.Dot, ranks: tuple[int, int], operands: tuple[str, str], in_place: bool, /, **given: Any
) -> Any:
    a, b = (given.pop(name) for name in operands)
    bias = given.pop("self", None)
    if in_place:
        given["out"] = bias
    return _product(dot, ranks, a, b, bias, **given)


def kernels(dot: tiles.Dot = tiles.dot) -> dict[str, Callable[..., Any]]:
    families = {
        "dot": ((1, 1), ("self", "tensor")),
        "mv": ((2, 1), ("self", "vec")),
        "mm": ((2, 2), ("self", "mat2")),
        "bmm": ((3, 3), ("self", "mat2")),
        "addmv": ((2, 1), ("mat", "vec")),
        "addmm": ((2, 2), ("mat1", "mat2")),
        "baddbmm": ((3, 3), ("batch1", "batch2")),
    }
    found: dict[str, Callable[..., Any]] = {}
    for family, (ranks, operands) in families.items():
        found[f"aten.{family}.default"] = found[f"aten.{family}.out"] = partial(
            _kernel, dot, ranks, operands, False
        )
        if "self" not in operands:
            found[f"aten.{family}_.default"] = partial(_kernel, dot, ranks, operands, True)
    return found
