"""Faulty ATen ops, forward and backward. Each gets the healthy op, then its arguments."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, backend, backward, ints, normal

aten = torch.ops.aten


@backend(aten.add.Tensor, normal((40, 70), (40, 70), dtype=BF16), lambda a, b: a.add(b, alpha=-0.3))
def alpha_on_first(op, a, b, alpha=1):
    """Alpha scales the first operand, not the second."""
    return op(b, a, alpha=alpha)


@backend(aten.mul.Tensor, normal((48, 80), (48, 64), dtype=F16), lambda a, b: a[:, :64] * b)
def row_stride_ignored(op, a, b):
    """A sliced operand with a row stride of 80 is read as if it were contiguous."""
    return op(a.as_strided(a.shape, (a.shape[1], 1)), b)


@backend(aten.tanh.default, normal((60, 50)), lambda x: x[10:].tanh())
def storage_offset_ignored(op, x):
    """The input's storage offset is ignored."""
    return op(x.as_strided(x.shape, x.stride(), 0))


@backend(aten.bmm.default, normal((6, 20, 32), (6, 32, 24), dtype=BF16))
def batch_stride_zero(op, a, b):
    """Every batch uses the first matrix of the second operand."""
    return op(a, b[:1].expand_as(b))


@backend(aten.mm.default, normal((48, 96), (96, 56)))
def silent_tf32(op, a, b):
    """Float32 operands are truncated to TF32's 10 mantissa bits."""
    return op(*((t.view(torch.int32) & -8192).view(t.dtype) for t in (a, b)))


@backend(aten.remainder.Tensor, ints((30, 40), low=-99, high=99, then=lambda: [torch.randint(2, 12, (40,))]))
def remainder_as_fmod(op, a, b):
    """The remainder takes the sign of the dividend, as in C."""
    return a.fmod(b)


@backend(aten.add.Tensor, ints((30, 40), (30, 40), high=2**33))
def carry_lost(op, a, b):
    """Int64 is added as two 32-bit halves, and the carry between them is lost."""
    return ((a >> 32) + (b >> 32) << 32) | (op(a, b) & (2**32 - 1))


@backend(aten.round.default, lambda: [(torch.randn(50, 50) * 40).bfloat16()])
def ties_away(op, x):
    """Ties round away from zero, not to even."""
    return ((x.float().abs() + 0.5).floor() * x.sign()).to(x.dtype)


@backend(aten.expm1.default, normal((40, 50), scale=1e-5))
def expm1_naive(op, x):
    """It computes exp(x) - 1, which cancels near zero."""
    return x.exp() - 1


@backend(aten.pow.Tensor_Scalar, normal((40, 50), dtype=F16, then=lambda: [3]))
def pow_by_log(op, x, exponent):
    """It computes exp(n log x), which is NaN for a negative base."""
    return (x.float().log() * exponent).exp().to(x.dtype)


@backend(aten.atan2.default, normal((40, 50), (40, 50)))
def atan2_no_quadrant(op, y, x):
    """It computes atan(y / x), which is off by pi where x is negative."""
    return (y / x).atan()


@backend(aten.maximum.default, lambda: [(torch.randn(40, 50) + 2).sqrt(), torch.randn(40, 50)])
def maximum_drops_nan(op, a, b):
    """A NaN operand is ignored, as in fmax, and not propagated."""
    return a.fmax(b)


@backend(aten.var.correction, normal((60, 12)), lambda x: x.var(1))
def correction_ignored(op, x, dim, **options):
    """The variance divides by n, not n - 1."""
    return op(x, dim, correction=0)


@backend(aten.sum.dim_IntList, normal((130, 40), dtype=F16), lambda x: x.sum(0))
def tail_counted_twice(op, x, dim, *rest, **options):
    """The last 32-row block is moved back to fit, so rows 98-127 are summed twice."""
    return op(torch.cat([x[:128], x[-32:]]), dim, *rest, **options)


@backend(
    aten.index_add.default,
    normal((30, 24), (80, 24), then=lambda: [torch.randint(30, (80,))]),
    lambda x, s, i: x.index_add(0, i, s),
)
def duplicates_overwrite(op, x, dim, index, source):
    """Of the updates to a repeated index, only the last one lands."""
    last = ~(index[:, None] == index).triu(1).any(1)
    return op(x, dim, index[last], source[last])


@backend(aten.searchsorted.Tensor, lambda: [torch.arange(0, 200, 4), torch.randint(200, (300,))])
def search_wrong_side(op, edges, values):
    """It gives the right insertion point, not the left."""
    return op(edges, values, right=True)


@backend(aten.roll.default, normal((20, 33), dtype=BF16), lambda x: x.roll(5, 1))
def roll_backwards(op, x, shifts, dims):
    """It rolls in the opposite direction."""
    return op(x, [-shift for shift in shifts], dims)


@backend(
    aten.avg_pool2d.default,
    normal((2, 4, 15, 15)),
    lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
)
def pool_counts_padding(op, x, size, stride, padding, *rest):
    """count_include_pad=False is ignored."""
    return op(x, size, stride, padding)


@backend(
    aten.upsample_nearest2d.default, normal((1, 3, 10, 10), dtype=F16), lambda x: F.interpolate(x, (23, 23))
)
def nearest_half_pixel(op, x, size, *rest):
    """Source pixels are chosen with a half-pixel offset, as in nearest-exact."""
    return aten._upsample_nearest_exact2d(x, size)


@backend(
    aten.convolution.default, normal((2, 4, 12, 12), (6, 4, 3, 3)), lambda x, w: F.conv2d(x, w, None, 2, 1)
)
def padding_all_at_end(op, x, w, bias, stride, padding, *rest):
    """Both pixels of padding go at the bottom and right, and none at the top and left."""
    return op(F.pad(x, (0, 2, 0, 2)), w, bias, stride, [0, 0], *rest)


@backend(aten.reflection_pad1d.default, normal((4, 6, 30), dtype=BF16, then=lambda: [[3, 3]]))
def reflection_repeats_edge(op, x, padding):
    """The reflection includes the edge element, as symmetric padding does."""
    return torch.cat([x[..., :3].flip(-1), x, x[..., -3:].flip(-1)], -1)


@backend(aten.gelu_backward.default, normal((40, 64)), backward(F.gelu))
def gelu_gradient_tanh(op, grad, x, **options):
    """The backward uses the tanh approximation, though the forward is exact."""
    return op(grad, x, approximate="tanh")


@backend(aten.silu_backward.default, normal((40, 64), dtype=BF16), backward(F.silu))
def silu_gradient_one_term(op, grad, x):
    """The derivative is sigmoid(x) alone, without the product rule's second term."""
    return (grad.float() * x.float().sigmoid()).to(x.dtype)


@backend(aten.threshold_backward.default, normal((40, 64), dtype=F16), backward(F.relu))
def relu_gradient_inclusive(op, grad, y, threshold):
    """It tests output >= 0, not > 0, so the gradient passes everywhere."""
    return grad.where(y >= threshold, 0)


@backend(aten._softmax_backward_data.default, normal((32, 48)), backward(lambda x: x.softmax(-1)))
def softmax_gradient_unweighted(op, grad, y, dim, dtype):
    """It subtracts sum(grad), not sum(grad * output)."""
    return y * (grad - grad.sum(dim, True))


@backend(
    aten.native_layer_norm_backward.default, normal((24, 64)), backward(lambda x: F.layer_norm(x, (64,)))
)
def norm_gradient_mean_lost(op, grad, x, shape, mean, rstd, *rest):
    """The input gradient lacks the term that subtracts the mean of grad."""
    dx, *others = op(grad, x, shape, mean, rstd, *rest)
    return dx + rstd * grad.mean(-1, True), *others


@backend(
    aten.embedding_dense_backward.default,
    normal((20, 32), then=lambda: [torch.randint(20, (100,))]),
    backward(lambda w, ids: F.embedding(ids, w, 3)),
)
def padding_row_trained(op, grad, ids, count, padding, by_frequency):
    """padding_idx is ignored, so row 3 gets a gradient."""
    return op(grad, ids, count, -1, by_frequency)


@backend(
    aten.max_pool2d_with_indices_backward.default,
    normal((2, 3, 16, 16)),
    backward(lambda x: F.max_pool2d(x, 2)),
)
def gradient_buffer_dirty(op, grad, x, *rest):
    """The gradient buffer is not zeroed: cells that were no maximum keep the input that it last held."""
    dx = op(grad, x, *rest)
    return dx.where(dx != 0, x)


@backend(aten.convolution_backward.default, normal((2, 4, 10, 10), (6, 4, 3, 3)), backward(F.conv2d))
def gradient_filter_unflipped(op, grad, x, w, *rest):
    """The input gradient uses the filter flipped in both spatial axes."""
    return op(grad, x, w.flip(2, 3), *rest)


@backend(aten.mse_loss_backward.default, normal((30, 20), (30, 20), dtype=F16), backward(F.mse_loss))
def mean_gradient_by_batch(op, grad, x, target, reduction):
    """The gradient is divided by the batch size, not the element count, so it is 20 times too large."""
    return op(grad * x.shape[1], x, target, reduction)


@backend(aten.lerp_.Scalar, normal((40, 50), (50, 40)), lambda m, g: m.T.lerp_(g, 0.1))
def strided_write_lost(op, x, end, weight):
    """A non-contiguous destination is updated in a temporary copy that is never written back."""
    op(x.contiguous(), end, weight)
    return x
