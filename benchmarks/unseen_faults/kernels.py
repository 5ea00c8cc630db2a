"""Faults in hand-written kernels: matrix products, quantizers, optimizers, scans and images."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, ints, kernel, normal


@kernel(torch.matmul, normal((160, 32), (32, 96), dtype=F16))
def swizzle_skips_tiles(a, b):
    """The tile swizzle mishandles its last group: rows 128-159, columns 32-95 stay zero."""
    out = a @ b
    out[128:, 32:] = 0
    return out


@kernel(torch.matmul, normal((48, 128), (128, 56), dtype=BF16))
def split_k_overlap(a, b):
    """Both K splits include term 64, so it is added twice."""
    return a[:, :65] @ b[:65] + a[:, 64:] @ b[64:]


@kernel(torch.matmul, normal((64, 40), (40, 128), dtype=F16))
def accumulator_kept_between_tiles(a, b):
    """The accumulator is not cleared, so each 32-wide tile includes those to its left."""
    return (a @ b).view(64, 4, 32).cumsum(1).flatten(1)


@kernel(torch.matmul, normal((32, 64), (64, 48), dtype=BF16))
def fragment_stored_transposed(a, b):
    """Each 8 x 8 fragment of the output is stored transposed."""
    return (a @ b).view(4, 8, 6, 8).permute(0, 3, 2, 1).reshape(32, 48)


@kernel(torch.matmul, normal((30, 44), (44, 36)))
def k_tail_unmasked(a, b):
    """The last K step is unmasked: four extra terms come from a's next row and b's first rows."""
    return a @ b + a.roll(-1, 0)[:, :4] @ b[:4]


@kernel(F.linear, normal((20, 48), (192, 48), (192,), dtype=BF16))
def bias_without_tile_offset(x, w, bias):
    """Every 64-wide tile adds the first 64 entries of the bias."""
    return F.linear(x, w, bias[:64].repeat(3))


@kernel(F.linear, normal((28, 96), (40, 96)))
def weights_cached_as_float8(x, w):
    """The weights are rounded to float8 e4m3."""
    return F.linear(x, w.to(torch.float8_e4m3fn).float())


@kernel(lambda a, b: a.int() @ b.int(), ints((24, 64), (64, 20), low=-128, high=128, dtype=torch.int8))
def signed_read_as_unsigned(a, b):
    """The first int8 operand is zero-extended, not sign-extended."""
    return a.view(torch.uint8).int() @ b.int()


@kernel(
    lambda x, q, scale: x @ (q * scale[:, None]).T,
    normal(
        (16, 64),
        dtype=F16,
        then=lambda: [torch.randint(-8, 8, (48, 64), dtype=torch.int8), (torch.rand(48) + 0.5).half()],
    ),
)
def channel_scale_as_tensor_scale(x, q, scale):
    """The first channel's scale is used for every output channel."""
    return x @ (q * scale[0]).T


@kernel(lambda x: (x / x.abs().amax(1, True) * 127).round().char(), normal((24, 80)))
def absmax_without_abs(x):
    """The scale comes from each row's maximum, not its largest magnitude."""
    return (x / x.amax(1, True) * 127).round().clamp(-128, 127).char()


@kernel(lambda x: (x * 128).clamp(-448, 448), normal((32, 64), dtype=BF16))
def float8_limit_of_other_format(x):
    """It saturates at 240, the limit of e4m3fnuz, not at 448."""
    return (x * 128).clamp(-240, 240)


@kernel(
    lambda x: (x.view(-1, 8).long() << torch.arange(8)).sum(1).byte(), ints((1600,), high=2, dtype=torch.bool)
)
def bits_packed_backwards(x):
    """The flags are packed with the most significant bit first."""
    return (x.view(-1, 8).long() << torch.arange(7, -1, -1)).sum(1).byte()


@kernel(
    lambda x, m: (x.long() * m >> 16).int(),
    ints((20, 50), low=-60000, high=60000, dtype=torch.int32, then=lambda: [51234]),
)
def requantize_overflows(x, multiplier):
    """The product overflows int32 before the shift."""
    return x * multiplier >> 16


@kernel(lambda p, g, m: p - 0.1 * (g + 0.9 * (0.9 * m + g)), normal((900,), (900,), (900,)))
def nesterov_ignored(p, g, m):
    """It takes a plain momentum step, not a Nesterov step."""
    return p - 0.1 * (0.9 * m + g)


@kernel(lambda p, g, m: p - 0.05 * (0.9 * m + 0.1 * g).sign(), normal((30, 40), (30, 40), (30, 40)))
def lion_betas_swapped(p, g, m):
    """The update's sign is taken with beta2, 0.99, not beta1, 0.9."""
    return p - 0.05 * (0.99 * m + 0.01 * g).sign()


@kernel(lambda p, g: p - 0.1 * g, normal((5000,), (5000,), dtype=BF16))
def chunk_stepped_twice(p, g):
    """The chunk of elements 2048-3071 is launched twice, so it takes two steps."""
    out = p - 0.1 * g
    out[2048:3072] -= 0.1 * g[2048:3072]
    return out


@kernel(lambda average, p: average.lerp(p, 0.01), normal((40, 50), (40, 50)))
def average_decay_reversed(average, p):
    """The decay weights the new value, so the two operands are in effect swapped."""
    return p.lerp(average, 0.01)


@kernel(
    lambda g: ~g.isfinite().all(1),
    lambda: (torch.randn(60, 32).masked_fill(torch.rand(60, 32) < 0.01, torch.inf).half(),),
)
def overflow_check_only_nan(g):
    """It tests for NaN only, and misses infinities."""
    return g.isnan().any(1)


@kernel(lambda x: x.flip(1).cumsum(1).flip(1), normal((10, 75), dtype=F16))
def reverse_scan_runs_forward(x):
    """The suffix sum runs from left to right."""
    return x.cumsum(1)


@kernel(lambda x: x.cumsum(1), ints((8, 64), high=20))
def scan_lacks_last_round(x):
    """The doubling scan stops a round early, so each sum covers only the last 32 elements."""
    for step in (1, 2, 4, 8, 16):
        x = x + F.pad(x, (step, -step))
    return x


@kernel(lambda x: x.sum(1), normal((50, 96)))
def reduction_loses_a_warp(x):
    """The tree reduction assumes a power of two, and leaves out columns 64-95."""
    return x[:, :64].sum(1)


@kernel(lambda x: x.var(1), lambda: (torch.randn(32, 128) + torch.linspace(0, 3, 128),))
def welford_merge_without_means(x):
    """Four partial variances are merged without the term for their differing means."""
    return x.view(32, 4, 32).var(2).sum(1) * 31 / 127


@kernel(lambda x: x.sort().values, normal((12, 50), dtype=F16))
def bitonic_padded_with_zero(x):
    """Rows are padded to 64 with zeros, not infinity, which displace the largest values."""
    return F.pad(x, (0, 14)).sort().values[:, :50]


@kernel(lambda x: x.topk(6).values, normal((20, 100), dtype=BF16))
def topk_by_magnitude(x):
    """The key drops the sign bit, so values are ranked by magnitude."""
    return x.gather(1, x.abs().topk(6).indices)


@kernel(lambda x, w: F.conv2d(x, w, groups=2), normal((2, 8, 10, 10), (12, 4, 3, 3), dtype=F16))
def group_offset_lost(x, w):
    """The second group reads the first group's input channels."""
    return F.conv2d(x[:, :4], w)


@kernel(lambda x, w: F.conv2d(x, w, padding=1), normal((1, 4, 32, 20), (6, 4, 3, 3)))
def strips_without_halo(x, w):
    """Each 8-row strip is zero-padded by itself, without its neighbours' rows."""
    return torch.cat([F.conv2d(strip, w, padding=1) for strip in x.split(8, 2)], 2)


@kernel(lambda x: F.max_pool2d(x, 3, 2, 1), normal((2, 6, 16, 16), dtype=BF16, mean=-1))
def pool_padded_with_zero(x):
    """The padding is zero, not minus infinity, and wins at the top and left borders."""
    return F.max_pool2d(F.pad(x, [1] * 4), 3, 2)


@kernel(lambda x: F.pixel_shuffle(x, 2), normal((2, 12, 7, 9), dtype=F16))
def depth_to_space_order(x):
    """Channels are split in DCR order, not CRD."""
    return F.pixel_shuffle(x.view(2, 4, 3, 7, 9).transpose(1, 2).flatten(1, 2), 2)


@kernel(lambda x: F.interpolate(x, 8, mode="bilinear", antialias=True), normal((1, 3, 28, 28)))
def antialias_ignored(x):
    """It shrinks the image without the antialiasing filter."""
    return F.interpolate(x, 8, mode="bilinear")


@kernel(lambda x, scale: x * scale[:, None, None], normal((2, 8, 6, 10), (8,), dtype=BF16))
def output_left_channels_last(x, scale):
    """The output is written as NHWC and labelled NCHW."""
    return (x * scale[:, None, None]).permute(0, 2, 3, 1).reshape(x.shape)


@kernel(
    lambda a, b: (a.int() + b).clamp(max=255).byte(),
    ints((3, 24, 24), (3, 24, 24), high=180, dtype=torch.uint8),
)
def packed_add_carries_across_lanes(a, b):
    """Four bytes are added as one word, so a sum wraps and carries into its neighbour."""
    return (a.view(torch.int32) + b.view(torch.int32)).view(torch.uint8)


@kernel(
    lambda w, ids: (w[ids] * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1, True),
    normal((9, 32), then=lambda: [torch.randint(9, (20, 6))]),
)
def bag_mean_counts_padding(w, ids):
    """Each bag's mean divides by 6, counting its padding ids."""
    return (w[ids] * (ids > 0)[..., None]).mean(1)


@kernel(torch.fft.fft, normal((6, 64)))
def twiddle_sign(x):
    """The twiddle factors have the wrong sign, so the spectrum is conjugated."""
    return torch.fft.fft(x).conj().resolve_conj()


@kernel(torch.cdist, normal((22, 16), (30, 16)))
def distance_left_squared(a, b):
    """The final square root is left out."""
    return torch.cdist(a, b).square()


@kernel(torch.sigmoid, normal((30, 100), dtype=F16, scale=3))
def table_clamped_early(x):
    """The lookup table covers only -4 to 4, and inputs are clamped to it."""
    return x.clamp(-4, 4).sigmoid()


@kernel(F.silu, normal((7, 143), dtype=BF16))
def vector_tail_untouched(x):
    """The 9 elements after the last full 16-wide vector keep their input values."""
    flat = x.flatten()
    return torch.cat([F.silu(flat[:992]), flat[992:]]).view_as(x)
