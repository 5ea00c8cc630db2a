"""Twins of the ops that are one step, or a few."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compmode.onnx.model import Node

Twin = Callable[..., Any]


def _sum(node: Node, *terms: Tensor) -> Tensor:
    return sum(terms[1:], terms[0])


def _mean(node: Node, *terms: Tensor) -> Tensor:
    return _sum(node, *terms) / len(terms)


def _einsum(node: Node, *operands: Tensor) -> Tensor:
    return torch.einsum(node.attribute("equation"), *operands)


def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = (x.T if node.attribute(flag, 0) else x for x, flag in ((a, "transA"), (b, "transB")))
    beta = 0 if c is None else node.attribute("beta", 1)
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, beta=beta, alpha=node.attribute("alpha", 1))


def _window(node: Node, x: Tensor, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations, and the pads in torch's order."""
    rank = x.dim() - 2
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, mode = node.attribute("pads", [0] * 2 * rank), node.attribute("auto_pad", "")
    if mode.startswith("SAME"):
        totals = [
            max(0, (math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size)
            for size, width, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    return strides, dilations, [pads[side * rank + axis] for axis in reversed(range(rank)) for side in (0, 1)]


def _conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    strides, dilations, pads = _window(node, x, weight.shape[2:])
    zeros, padded = [0] * len(strides), functional.pad(x, pads) if any(pads) else x
    return torch.convolution(
        padded, weight, bias, strides, zeros, dilations, False, zeros, node.attribute("group", 1)
    )


def _conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    strides, dilations, pads = _window(node, x, weight.shape[2:])
    zeros, group = [0] * len(strides), node.attribute("group", 1)
    extra = node.attribute("output_padding", zeros)
    full = torch.convolution(x, weight, bias, strides, zeros, dilations, True, extra, group)
    return functional.pad(full, [-pad for pad in pads])


def _max_pool(node: Node, x: Tensor) -> Any:
    kernel = node.attribute("kernel_shape")
    strides, dilations, pads = _window(node, x, kernel)
    pool = getattr(functional, f"max_pool{len(kernel)}d")
    padded = functional.pad(x, pads, value=-math.inf)
    return pool(padded, kernel, strides, 0, dilations, bool(node.attribute("ceil_mode", 0)))


def _average_pool(node: Node, x: Tensor) -> Any:
    kernel = node.attribute("kernel_shape")
    strides, _, pads = _window(node, x, kernel)
    pool, ceil = getattr(functional, f"avg_pool{len(kernel)}d"), bool(node.attribute("ceil_mode", 0))
    mean = pool(functional.pad(x, pads), kernel, strides, 0, ceil)
    if node.attribute("count_include_pad", 0) or not any(pads):
        return mean
    return mean / pool(functional.pad(torch.ones_like(x[:1, :1]), pads), kernel, strides, 0, ceil)


def _reduction(reduce: Callable[[Tensor, list[int], bool], Tensor]) -> Twin:
    def twin(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
        dims = node.attribute("axes") if axes is None else axes.tolist()
        return reduce(x, dims or list(range(x.dim())), bool(node.attribute("keepdims", 1)))

    return twin


def _standardized(node: Node, x: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(first % x.dim(), x.dim()))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    inverse = ((centred * centred).mean(dims, keepdim=True) + node.attribute("epsilon", 1e-5)).rsqrt()
    return centred * inverse, mean, inverse


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


def _layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    normal, mean, inverse = _standardized(node, x, node.attribute("axis", -1))
    return normal * scale if bias is None else normal * scale + bias, mean, inverse


def _rms_norm(node: Node, x: Tensor, scale: Tensor) -> Any:
    dims = list(range(node.attribute("axis", -1) % x.dim(), x.dim()))
    return x * ((x * x).mean(dims, keepdim=True) + node.attribute("epsilon", 1e-5)).rsqrt() * scale


def _group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = node.attribute("num_groups", x.shape[1])
    normal = _standardized(node, x.reshape(len(x), groups, -1), 2)[0].reshape(x.shape)
    return normal * _per_channel(scale, x) + _per_channel(bias, x)


def _batch_norm(node: Node, x: Tensor, *statistics: Tensor) -> Any:
    scale, bias, mean, variance = (_per_channel(values, x) for values in statistics)
    return (x - mean) * (variance + node.attribute("epsilon", 1e-5)).rsqrt() * scale + bias


def _mean_variance_norm(node: Node, x: Tensor) -> Tensor:
    dims = node.attribute("axes", [0, 2, 3])
    mean = x.mean(dims, keepdim=True)
    return (x - mean) / (((x * x).mean(dims, keepdim=True) - mean * mean).sqrt() + 1e-9)


def _range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """As a running sum, which is how the op's function body defines it."""
    terms = delta.repeat(math.ceil((limit.item() - start.item()) / delta.item()))
    terms[0] = start
    return terms.cumsum(0)


def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    mode = node.attribute("mode", "linear")
    mode = mode if mode == "nearest" else "bi" + mode.removeprefix("bi")
    padding, corners = node.attribute("padding_mode", "zeros"), bool(node.attribute("align_corners", 0))
    return functional.grid_sample(x, grid, mode, padding, corners)


def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    zero = torch.zeros((), dtype=torch.uint8) if zero is None else zero
    shape = [-1 if dim == node.attribute("axis", 1) % x.dim() else 1 for dim in range(x.dim())]
    codes = (x / scale.reshape(shape)).round().clamp(-(2**31), 2**31).long() + zero.long().reshape(shape)
    return codes.clamp(torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max).to(zero.dtype)


def _plain(function: Callable[..., Any]) -> Twin:
    def twin(node: Node, *inputs: Tensor) -> Any:
        return function(*inputs)

    return twin


_SAME_NAME = "Add Sub Mul Div MatMul Sqrt Reciprocal Exp Log Erf Tanh Sigmoid Relu Sin Cos"

TWINS: dict[str, Twin] = {
    "Pow": lambda node, x, power: x ** (power.item() if power.numel() == 1 else power),
    "Sum": _sum,
    "Mean": _mean,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda node, x: x.mean(list(range(2, x.dim())), keepdim=True),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceL1": _reduction(lambda x, dims, keep: x.abs().sum(dims, keep)),
    "ReduceL2": _reduction(lambda x, dims, keep: (x * x).sum(dims, keep).sqrt()),
    "ReduceSumSquare": _reduction(lambda x, dims, keep: (x * x).sum(dims, keep)),
    "ReduceLogSum": _reduction(lambda x, dims, keep: x.sum(dims, keep).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "CumSum": lambda node, x, axis: x.cumsum(int(axis)),
    "Softmax": lambda node, x: x.softmax(node.attribute("axis", -1)),
    "LogSoftmax": lambda node, x: x.log_softmax(node.attribute("axis", -1)),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "Range": _range,
    "GridSample": _grid_sample,
    "QuantizeLinear": _quantize,
}
TWINS |= {op: _plain(getattr(torch, op.lower())) for op in _SAME_NAME.split()}
