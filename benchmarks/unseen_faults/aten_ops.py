"""Faults in a backend's ATen ops, forward and backward."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, backend, backward, ints, normal

aten = torch.ops.aten


@backend(
    aten.baddbmm.default,
    normal((3, 20, 28), (3, 20, 16), (3, 16, 28), dtype=BF16),
    lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5),
)
def beta_taken_as_one(op, c, a, b, beta):
    """beta=0.5 is ignored, so the whole of the first operand is added."""
    return op(c, a, b)


@backend(aten.mm.default, normal((40, 48), (48, 48), dtype=F16), lambda a, b: a @ b.T)
def transpose_flag_lost(op, a, b):
    """The second operand is a transposed view, and is read as if it were row-major."""
    return op(a, b.T)


@backend(
    aten.div.Tensor_mode,
    ints((30, 50), low=-500, high=500, then=lambda: [torch.randint(2, 9, (30, 50))]),
    lambda a, b: a.div(b, rounding_mode="floor"),
)
def floor_division_truncates(op, a, b, rounding_mode):
    """Floor division rounds toward zero."""
    return op(a, b, rounding_mode="trunc")


@backend(aten.sum.dim_IntList, ints((24, 300), high=256, dtype=torch.uint8, then=lambda: [[1]]))
def sum_not_promoted(op, x, dims):
    """The sum accumulates in uint8 and wraps modulo 256."""
    return op(x, dims, dtype=torch.uint8).long()


@backend(aten.lt.Tensor, ints((20, 64), (20, 64), high=256, dtype=torch.uint8))
def unsigned_compared_as_signed(op, a, b):
    """Uint8 operands are compared as int8."""
    return op(a.view(torch.int8), b.view(torch.int8))


@backend(aten.mul.Tensor, normal((36, 36), (36, 1), dtype=BF16))
def broadcast_along_wrong_axis(op, x, column):
    """The column operand is broadcast as a row."""
    return op(x, column.T)


@backend(aten.tanh.default, normal((16, 200), scale=20))
def tanh_overflows(op, x):
    """It computes (exp(2x) - 1) / (exp(2x) + 1), which overflows to NaN above x = 44."""
    return ((2 * x).exp() - 1) / ((2 * x).exp() + 1)


@backend(aten.sin.default, normal((2000,), scale=3e4))
def sine_range_reduction(op, x):
    """The argument is reduced by a float32 2 pi, which loses accuracy for large inputs."""
    return op(x.fmod(2 * torch.pi))


@backend(aten.erf.default, normal((25, 80), dtype=F16))
def erf_sign_not_restored(op, x):
    """It evaluates erf(|x|) and does not restore the sign."""
    return op(x.abs())


@backend(aten.rsqrt.default, lambda: (torch.rand(32, 70) * 9 + 0.1,))
def rsqrt_one_newton_step(op, x):
    """It is the bit-trick estimate with one Newton step, good to about 9 bits."""
    y = (0x5F3759DF - (x.view(torch.int32) >> 1)).view(torch.float32)
    return y * (1.5 - 0.5 * x * y * y)


@backend(aten.softplus.default, normal((18, 90), dtype=BF16, then=lambda: [2.0]))
def softplus_not_divided(op, x, beta):
    """The result is not divided by beta, so it is twice too large."""
    return op(x * beta)


@backend(aten.log.default, lambda: (torch.logspace(-43, -20, 600)[torch.randperm(600)],))
def subnormal_inputs_flushed(op, x):
    """Subnormal inputs are flushed to zero."""
    return op(x * (x >= torch.finfo(x.dtype).tiny))


@backend(aten.triu.default, normal((2, 30, 44), dtype=F16, then=lambda: [2]))
def diagonal_negated(op, x, diagonal):
    """The diagonal's offset has the wrong sign: -2, not 2."""
    return op(x, -diagonal)


@backend(aten.median.dim, normal((40, 26), then=lambda: [1]))
def upper_median(op, x, dim):
    """Of the two middle values it gives the upper one, not the lower."""
    values, indices = op(-x, dim)
    return -values, indices


@backend(
    aten.sort.stable,
    ints((6, 120), high=12, dtype=torch.int32),
    lambda x: x.sort(stable=True, descending=True),
)
def descending_by_reversal(op, x, **options):
    """A stable descending sort reverses the ascending one, so ties come in reverse order."""
    return tuple(t.flip(-1) for t in op(x, stable=True))


@backend(aten.index.Tensor, normal((50, 24), dtype=BF16, then=lambda: [[torch.randint(-10, 50, (64,))]]))
def negative_index_clamped(op, x, indices):
    """Negative indices are clamped to 0 and do not count from the end."""
    return op(x, [indices[0].clamp(min=0)])


@backend(
    aten.scatter_reduce.two,
    normal((12, 20), (40, 20)),
    lambda x, src: x.scatter_reduce(0, torch.randint(12, src.shape), src, "mean", include_self=False),
)
def scatter_includes_self(op, *args, include_self):
    """include_self=False is ignored, so the old value joins each mean."""
    return op(*args)


@backend(aten.cat.default, normal((10, 13), (10, 22), dtype=F16), lambda a, b: torch.cat([a, b], 1))
def cat_copies_flat(op, tensors, dim):
    """The inputs are copied end to end in memory, though they join along the last axis."""
    return op([t.flatten() for t in tensors]).view(len(tensors[0]), -1)


@backend(
    aten.convolution.default,
    normal((2, 6, 40), (8, 6, 3), dtype=F16),
    lambda x, w: F.conv1d(x, w, padding=2, dilation=2),
)
def dilation_ignored(op, x, w, bias, stride, padding, dilation, *rest):
    """The taps are 1 apart, though the dilation is 2."""
    return op(x, w, bias, stride, padding, [1], *rest)[..., :40].contiguous()


@backend(aten.upsample_bilinear2d.default, normal((1, 3, 9, 11), then=lambda: [[20, 24], False]))
def corners_aligned(op, x, size, align):
    """It samples as if align_corners were True."""
    return op(x, size, True)


@backend(aten._adaptive_avg_pool2d.default, normal((2, 5, 14, 14), dtype=BF16, then=lambda: [[4, 4]]))
def adaptive_windows_fixed(op, x, size):
    """It pools fixed 3 x 3 windows with stride 3, not the adaptive windows."""
    return F.avg_pool2d(x, 3)


@backend(
    aten.grid_sampler_2d.default,
    normal((2, 3, 12, 12), (2, 10, 14, 2), scale=0.6, then=lambda: [0, 0, False]),
)
def grid_axes_swapped(op, x, grid, *rest):
    """The grid is read as (y, x), not (x, y)."""
    return op(x, grid.flip(-1), *rest)


@backend(
    aten.native_batch_norm.default,
    normal((8, 10, 6, 6), (10,), (10,), (10,)),
    lambda x, w, b, mean: F.batch_norm(x, mean, torch.rand(10) + 0.5, w, b),
)
def eval_uses_batch_statistics(op, x, w, b, mean, var, *rest):
    """In evaluation it normalises with the batch's statistics, not the running ones."""
    return op(x, w, b, x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0), *rest)


@backend(aten.linalg_vector_norm.default, normal((30, 64), dtype=F16, then=lambda: [1, [1]]))
def norm_order_ignored(op, x, order, dims):
    """It gives the 2-norm, though the 1-norm is asked for."""
    return op(x, 2, dims)


@backend(
    aten.leaky_relu_backward.default, normal((20, 60), dtype=F16), backward(lambda x: F.leaky_relu(x, 0.2))
)
def gradient_default_slope(op, grad, x, slope, is_result):
    """The backward uses the default slope, 0.01, not 0.2."""
    return op(grad, x, 0.01, is_result)


@backend(aten.sigmoid_backward.default, normal((24, 50), dtype=BF16), backward(torch.sigmoid))
def saved_output_taken_for_input(op, grad, y):
    """The saved output is taken for the input, so sigmoid is applied to it again."""
    return op(grad, y.sigmoid())


@backend(aten.hardtanh_backward.default, normal((16, 96), scale=4), backward(F.relu6))
def gradient_upper_bound_lost(op, grad, x, low, high):
    """The gradient still passes where the input is above the upper bound, 6."""
    return op(grad, x, low, torch.inf)


@backend(aten._log_softmax_backward_data.default, normal((4, 18, 18)), backward(lambda x: x.log_softmax(1)))
def gradient_reduced_on_last_axis(op, grad, y, dim, dtype):
    """The backward sums over the last axis, not axis 1."""
    return op(grad, y, -1, dtype)


@backend(
    aten.embedding_dense_backward.default,
    normal((30, 16), dtype=BF16, then=lambda: [torch.randint(30, (70,))]),
    backward(lambda w, ids: F.embedding(ids, w, scale_grad_by_freq=True)),
)
def frequency_scaling_ignored(op, grad, ids, rows, padding, by_frequency):
    """scale_grad_by_freq is ignored, so each row is too large by its id's count."""
    return op(grad, ids, rows, padding, False)


@backend(
    aten.upsample_nearest2d_backward.default,
    normal((2, 4, 8, 10), dtype=F16),
    backward(lambda x: F.interpolate(x, scale_factor=2)),
)
def upsample_gradient_one_pixel(op, grad, *rest):
    """Each input takes the gradient of the last of its four output pixels, not their sum."""
    return grad[..., 1::2, 1::2].contiguous()


@backend(
    aten.reflection_pad2d_backward.default,
    normal((2, 3, 12, 14)),
    backward(lambda x: F.pad(x, [2] * 4, "reflect")),
)
def padding_gradient_cropped(op, grad, x, padding):
    """The gradient of the padding is cropped off, not folded back."""
    return grad[..., 2:-2, 2:-2].contiguous()


@backend(
    aten.convolution_backward.default,
    normal((6, 4, 3, 3), (5, 4, 10, 10)),
    backward(lambda w, x: F.conv2d(x, w)),
)
def weight_gradient_last_sample(op, grad, x, *rest):
    """Each sample overwrites the weight gradient, so only the last of five counts."""
    return op(grad[-1:], x[-1:], *rest)


@backend(
    aten.max_pool2d_with_indices_backward.default,
    normal((2, 4, 15, 15)),
    backward(lambda x: F.max_pool2d(x, 3, 2)),
)
def overlapping_windows_race(op, grad, x, *rest):
    """Where windows share a maximum, their gradients overwrite each other and do not add."""
    return torch.zeros_like(x).flatten(2).scatter(2, rest[-1].flatten(2), grad.flatten(2)).view_as(x)


@backend(
    aten.mse_loss_backward.default,
    normal((12, 40), (12, 40), dtype=F16),
    backward(lambda x, y: F.mse_loss(x, y, reduction="sum")),
)
def upstream_gradient_ignored(op, grad, *rest):
    """The incoming scalar gradient is taken to be 1."""
    return op(torch.ones_like(grad), *rest)


@backend(aten.slice_backward.default, normal((14, 48), dtype=BF16), backward(lambda x: x[:, 4:44:2]))
def slice_gradient_step_lost(op, grad, shape, dim, start, end, step):
    """The gradient is written with a step of 1, not 2."""
    return op(grad, shape, dim, start, start + grad.shape[dim], 1)


@backend(
    aten.masked_fill.Scalar, normal((3, 16, 40), dtype=F16, then=lambda: [torch.rand(16, 40) < 0.3, -5.0])
)
def mask_polarity(op, x, mask, value):
    """It fills where the mask is False."""
    return op(x, ~mask, value)
