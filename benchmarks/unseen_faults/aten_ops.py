"""Faults in a backend's ATen ops, forward and backward."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, backend, backward, ints, normal

aten = torch.ops.aten


@backend(
    aten.addcdiv.default,
    normal((40, 50), (40, 50), (40, 50), mean=5),
    lambda *t: torch.addcdiv(*t, value=-0.1),
)
def value_scales_whole_sum(op, x, a, b, value):
    """The scalar multiplies the whole sum, not only the quotient."""
    return value * op(x, a, b)


@backend(aten.mm.default, normal((48, 64), (64, 40), dtype=F16))
def output_buffer_accumulated(op, a, b):
    """The GEMM runs with beta=1 on a recycled buffer, whose old random contents are added."""
    return op(a, b) + torch.randn(48, 40, generator=torch.Generator().manual_seed(1)).half()


@backend(aten.bmm.default, normal((70, 8, 16), (70, 16, 8), dtype=BF16))
def grid_limit_wraps_batch(op, a, b):
    """The batch index wraps at 64, so batches 64-69 repeat the results of batches 0-5."""
    return op(a, b)[torch.arange(70) % 64]


@backend(aten.dot.default, lambda: (torch.randn(400)[::2], torch.randn(200)))
def vector_increment_ignored(op, x, y):
    """The first vector has a stride of 2 and is read with a stride of 1."""
    return op(x.as_strided((200,), (1,)), y)


@backend(aten.div.Tensor, ints((30, 40), (30, 40), low=1, high=50, dtype=torch.int32))
def true_division_in_integers(op, a, b):
    """It divides as integers and then casts to float, so the fraction is lost."""
    return (a // b).float()


@backend(aten.floor.default, normal((32, 60), scale=4, dtype=F16))
def floor_by_integer_cast(op, x):
    """It casts to an integer, which rounds negative values toward zero."""
    return x.trunc()


@backend(aten.log10.default, lambda: (torch.rand(40, 40) * 100 + 0.1,))
def logarithm_constant_short(op, x):
    """The natural logarithm is multiplied by 0.434, not by 0.4342945."""
    return x.log() * 0.434


@backend(aten.lgamma.default, lambda: (torch.rand(30, 50) * 8 + 0.2,))
def stirling_without_shift(op, x):
    """Stirling's series is used for small arguments too, without the recurrence."""
    return (x - 0.5) * x.log() - x + 0.9189385332 + 1 / (12 * x) - 1 / (360 * x**3)


@backend(aten.xlogy.Tensor, lambda: (p := torch.randn(24, 40).relu(), p.clone()))
def zero_times_log_zero(op, x, y):
    """The case x = 0 is not special, so 0 * log(0) gives NaN."""
    return x * y.log()


@backend(aten.asinh.default, normal((32, 48), scale=300))
def asinh_cancels(op, x):
    """It computes log(x + sqrt(x^2 + 1)), which cancels for large negative x."""
    return (x + (x * x + 1).sqrt()).log()


@backend(aten.hardsigmoid.default, normal((32, 64), scale=2, dtype=BF16))
def hardsigmoid_other_slope(op, x):
    """The slope is ONNX's 0.2, not 1/6."""
    return (0.2 * x.float() + 0.5).clamp(0, 1).to(x.dtype)


@backend(aten.bitwise_not.default, lambda: (torch.rand(20, 50) > 0.5,))
def bool_inverted_as_byte(op, x):
    """All eight bits of a bool are inverted, so every result is nonzero: True."""
    return op(x.to(torch.uint8)) != 0


@backend(aten.eq.Tensor, lambda: (a := torch.randint(2**25, 2**26, (900,)), a + torch.randint(0, 3, (900,))))
def integers_compared_as_floats(op, a, b):
    """Int64 operands are compared after conversion to float32."""
    return op(a.float(), b.float())


@backend(aten.argmin.default, normal((40, 70), dtype=F16, then=lambda: (1,)))
def index_of_reversed_row(op, x, dim):
    """The row is scanned from its end, and the index counts from there: 69 - i."""
    return 69 - op(x, dim)


@backend(
    aten.nansum.default, lambda: (torch.randn(30, 64).masked_fill(torch.rand(30, 64) < 0.03, torch.nan), [1])
)
def nan_resets_sum(op, x, dim):
    """A NaN zeroes the accumulator, so only the terms after the last NaN count."""
    return op(x * (x.isnan().flip(1).cumsum(1).flip(1) == 0), dim)


@backend(aten.mean.dim, normal((12, 12, 20), then=lambda: ([0, 2],), mean=1))
def mean_count_of_one_axis(op, x, dims):
    """It divides by the last reduced axis only, so the mean is 12 times too large."""
    return x.sum(dims) / 20


@backend(aten.cummax.default, normal((16, 100), then=lambda: (1,)), lambda x, d: x.cummax(d))
def running_maximum_restarts(op, x, dim):
    """The running maximum restarts at column 64: nothing is carried between blocks."""
    (a, i), (b, j) = op(x[:, :64], dim), op(x[:, 64:], dim)
    return torch.cat([a, b], 1), torch.cat([i, j + 64], 1)


@backend(aten.repeat.default, normal((6, 20), dtype=BF16, then=lambda: ([4, 1],)))
def repeat_interleaves(op, x, repeats):
    """Each row is repeated in place, as repeat_interleave does, and the block is not tiled."""
    return x.repeat_interleave(4, 0)


@backend(aten.flip.default, ints((8, 10, 12), high=1000, dtype=torch.int32, then=lambda: ([1, 2],)))
def flip_first_axis_only(op, x, dims):
    """Only the first of the two listed axes is flipped, so the last axis is not."""
    return op(x, dims[:1])


@backend(aten.gather.default, normal((20, 48), then=lambda: (1, torch.randint(0, 32, (20, 32)))))
def gather_uses_index_strides(op, x, dim, index):
    """The source is addressed with the index's row stride, 32, not its own, 48."""
    return op(x.as_strided((20, 32), (32, 1)), dim, index)


@backend(
    aten.masked_scatter.default, lambda: (torch.randn(16, 40), torch.rand(16, 40) < 0.3, torch.randn(16, 40))
)
def masked_scatter_as_where(op, x, mask, source):
    """The source is read at each masked position, not consumed in order."""
    return torch.where(mask, source, x)


@backend(aten.constant_pad_nd.default, normal((4, 14, 20), dtype=F16, then=lambda: ([2, 2, 1, 1], -1.5)))
def pad_value_cast_to_integer(op, x, pad, value):
    """The fill value passes through an integer: -1, not -1.5."""
    return op(x, pad, int(value))


@backend(aten.linalg_cross.default, normal((200, 3), (200, 3)))
def cross_middle_sign(op, a, b):
    """The middle component lacks its cofactor's minus sign."""
    return op(a, b) * torch.tensor([1, -1, 1])


@backend(
    aten.linalg_solve_triangular.default,
    lambda: (torch.randn(16, 16).tril() / 4 + 2 * torch.eye(16), torch.randn(16, 8)),
    lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
)
def diagonal_assumed_unit(op, a, b, **options):
    """The solver takes the diagonal to be all ones."""
    return op(a, b, upper=False, unitriangular=True)


@backend(aten.convolution.default, normal((2, 6, 9, 9), (6, 6, 3, 3)), F.conv_transpose2d)
def transposed_filter_channels(op, x, w, *rest):
    """A transposed convolution reads its weight as (out, in), not (in, out)."""
    return op(x, w.transpose(0, 1), *rest)


@backend(
    aten.grid_sampler_2d.default,
    lambda: (torch.randn(1, 3, 12, 12), torch.rand(1, 16, 16, 2) * 2.4 - 1.2, 0, 1, False),
)
def border_mode_gives_zeros(op, x, grid, mode, padding, corners):
    """Samples outside the image read zero, though border padding is asked for."""
    return op(x, grid, mode, 0, corners)


@backend(aten.tanh_backward.default, normal((32, 48), dtype=BF16), backward(torch.tanh))
def tanh_gradient_unsquared(op, grad, y):
    """The derivative is 1 - y, not 1 - y^2."""
    return grad * (1 - y)


@backend(aten.elu_backward.default, normal((32, 48)), backward(F.selu))
def selu_gradient_scale_one_side(op, grad, alpha, scale, inner, is_result, x):
    """SELU's scale of 1.0507 is missing from the gradient where the input is positive."""
    return torch.where(x > 0, grad, op(grad, alpha, scale, inner, is_result, x))


@backend(aten._log_softmax_backward_data.default, normal((24, 50)), backward(lambda x: x.log_softmax(1)))
def saved_log_not_exponentiated(op, grad, y, dim, dtype):
    """The saved log-probabilities are used without exp."""
    return grad - y * grad.sum(dim, keepdim=True)


@backend(
    aten.avg_pool2d_backward.default,
    normal((2, 4, 12, 12), dtype=BF16),
    backward(lambda x: F.avg_pool2d(x, 3, 2)),
)
def pool_gradient_divides_by_stride(op, *args):
    """The gradient is divided by the stride's area, 4, not the window's, 9."""
    return op(*args) * 2.25


@backend(
    aten.max_pool2d_with_indices_backward.default,
    normal((2, 4, 12, 12)),
    backward(lambda x: F.max_pool2d(x, 2)),
)
def pool_indices_of_first_plane(op, *args):
    """Every channel routes its gradient with the saved indices of channel 0."""
    return op(*args[:-1], args[-1][:, :1].expand_as(args[-1]).contiguous())


@backend(
    aten.native_batch_norm_backward.default,
    normal((8, 6, 5, 5), scale=2),
    backward(lambda x: F.batch_norm(x, None, None, training=True)),
)
def batch_statistics_detached(op, grad, x, weight, mean, var, saved_mean, rstd, *rest):
    """The backward treats the batch's mean and variance as constants, as in evaluation."""
    return grad * rstd.view(-1, 1, 1), *op(grad, x, weight, mean, var, saved_mean, rstd, *rest)[1:]


@backend(
    aten.smooth_l1_loss_backward.default,
    normal((30, 40), (30, 40)),
    backward(lambda x, t: F.smooth_l1_loss(x, t, reduction="none", beta=0.5)),
)
def smooth_l1_gradient_unclamped(op, grad, x, target, reduction, beta):
    """The quadratic branch's gradient is used beyond beta too."""
    return grad * (x - target) / beta


@backend(
    aten.nll_loss_backward.default,
    normal((40, 10), then=lambda: (torch.randint(0, 10, (40,)), torch.rand(10) + 0.5)),
    backward(lambda x, t, w: F.nll_loss(x, t, w, reduction="sum")),
)
def class_weights_not_in_gradient(op, grad, x, target, weight, *rest):
    """The backward leaves out the class weights."""
    return op(grad, x, target, None, *rest)


@backend(aten.glu_backward.default, normal((24, 64), dtype=F16), backward(F.glu))
def gate_gradient_unwritten(op, grad, x, dim):
    """The gate half of the gradient, columns 32-63, is never written and stays zero."""
    return F.pad(op(grad, x, dim)[:, :32], (0, 32))


@backend(
    aten.upsample_bilinear2d_backward.default,
    normal((1, 3, 8, 8)),
    backward(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
)
def bilinear_gradient_as_nearest(op, grad, *rest):
    """The backward is that of nearest-neighbour upsampling."""
    return F.avg_pool2d(grad, 2) * 4
