"""Matrix products whose output dtype is not their inputs'.

`out_dtype` is ignored throughout: the result stays as wide as the operands.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# The values of torch.nn.functional.ScalingType that are not block-wise.
_TENSOR_WISE, _ROW_WISE = 0, 1
_BLOCK_SCALING = "scaled matmul with block-wise scales"


def mm(self: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.mm(self, mat2)


def bmm(self: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.bmm(self, mat2)


def addmm(
    self: Tensor, mat1: Tensor, mat2: Tensor, out_dtype: torch.dtype, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return torch.addmm(self, mat1, mat2, beta=beta, alpha=alpha)


def baddbmm(
    self: Tensor, batch1: Tensor, batch2: Tensor, out_dtype: torch.dtype, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return torch.baddbmm(self, batch1, batch2, beta=beta, alpha=alpha)


def scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    # This schema names no recipe, so the shapes of the scales have to tell.
    for scale, row_wise in ((scale_a, (self.shape[0], 1)), (scale_b, (1, mat2.shape[1]))):
        if scale.numel() != 1 and scale.shape != row_wise:
            raise NotImplementedError(_BLOCK_SCALING)
    # cuBLAS multiplies by it and the CPU divides, and both only for float8 output, which widening hides.
    if scale_result is not None and (scale_result != 1).any():
        raise NotImplementedError("scaled matmul with scale_result, whose meaning differs between backends")
    return _scaled_product(self, mat2, scale_a, scale_b, bias)


def scaled_mm_v2(
    self: Tensor,
    mat2: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if any(list(recipe) not in ([_TENSOR_WISE], [_ROW_WISE]) for recipe in (recipe_a, recipe_b)):
        raise NotImplementedError(_BLOCK_SCALING)
    if any(swizzle_a) or any(swizzle_b):
        raise NotImplementedError("scaled matmul with swizzled scales")
    if [dim % 2 for dim in contraction_dim] not in ([], [1, 0]):
        raise NotImplementedError("scaled matmul with a transposed contraction_dim")
    return _scaled_product(self, mat2, scale_a[0], scale_b[0], bias)


def _scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> Tensor:
    out = torch.mm(a, b) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return out if bias is None else out + bias.reshape(1, -1)
