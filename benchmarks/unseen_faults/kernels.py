"""Faults in wrapped kernels: GEMMs, quantizers, optimizers, scans, images and linear algebra."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, ints, kernel, normal

I8, I32, U8 = torch.int8, torch.int32, torch.uint8


@kernel(torch.matmul, normal((64, 96), (96, 64), dtype=F16))
def shared_memory_swizzle_unmatched(a, b):
    """Tiles of a are stored swizzled and read plain: odd rows swap adjacent 8-wide K groups."""
    a = a.clone()
    a[1::2] = a[1::2][:, torch.arange(96) ^ 8]
    return a @ b


@kernel(torch.matmul, normal((48, 128), (128, 56), dtype=BF16))
def prologue_tile_skipped(a, b):
    """The pipeline's first K tile is loaded and never multiplied: terms 0-31 are left out."""
    return a[:, 32:] @ b[32:]


@kernel(torch.matmul, normal((32, 64), (64, 32), dtype=F16))
def fragment_rows_interleaved(a, b):
    """In each 16-row tile, the rows r and r + 8 of a thread are stored as rows 2r and 2r + 1."""
    return (a @ b).view(2, 2, 8, 32).transpose(1, 2).reshape(32, 32)


@kernel(lambda a, b: (a @ b).relu(), normal((40, 128), (128, 48)))
def activation_in_each_split(a, b):
    """ReLU is applied to each of two K splits before they are added."""
    return (a[:, :64] @ b[:64]).relu() + (a[:, 64:] @ b[64:]).relu()


@kernel(torch.matmul, normal((40, 64), (64, 40)))
def split_product_lacks_cross_term(a, b):
    """Of three bfloat16 passes, high(a) * low(b) is lost, so b has only bfloat16 precision."""
    return a @ b.bfloat16().float()


@kernel(torch.matmul, normal((50, 32), (32, 40), dtype=BF16))
def store_mask_uses_other_extent(a, b):
    """Rows are masked with N = 40, not M = 50, so rows 40-49 keep the buffer's NaN."""
    return F.pad(a[:40] @ b, (0, 0, 0, 10), value=torch.nan)


@kernel(lambda a: a @ a.T, normal((36, 50)))
def mirror_doubles_diagonal(a):
    """The lower triangle is mirrored by adding its transpose, which doubles the diagonal."""
    lower = (a @ a.T).tril()
    return lower + lower.T


@kernel(
    lambda q, s: q * s.repeat_interleave(16, 0).repeat_interleave(16, 1),
    lambda: (torch.randint(-127, 128, (64, 64), dtype=I8), torch.rand(4, 4) + 0.1),
)
def block_scales_transposed(q, s):
    """The grid of 16 x 16 block scales is read column-major."""
    return q * s.T.repeat_interleave(16, 0).repeat_interleave(16, 1)


@kernel(
    lambda a, b: (a.int() - 128) @ b.int(),
    lambda: (torch.randint(0, 256, (24, 48), dtype=U8), torch.randint(-128, 128, (48, 32), dtype=I8)),
)
def zero_point_compensation_lost(a, b):
    """The term -128 * column sums of b, for the activation's zero point, is left out."""
    return a.int() @ b.int()


@kernel(lambda x: (x * 32).round().clamp(-127, 127).to(I8), normal((40, 64), scale=3))
def symmetric_range_one_too_wide(x):
    """The lower clamp is -128, not -127."""
    return (x * 32).round().clamp(-128, 127).to(I8)


@kernel(lambda x: ((x + 128) >> 8).to(I8), ints((32, 64), low=-30000, high=30000, dtype=I32))
def rounding_nudge_after_shift(x):
    """The rounding constant is added after the shift, as 1, so half the results are one too large."""
    return ((x >> 8) + 1).to(I8)


@kernel(
    lambda q, table: table[q.long()],
    lambda: (torch.randint(0, 16, (32, 64), dtype=U8), torch.randn(16).sort()[0].half()),
)
def codebook_index_three_bits(q, table):
    """The 4-bit code is masked with 7, so codes 8-15 read entries 0-7."""
    return table[q.long() & 7]


@kernel(lambda x: x * 0.5, normal((32, 50), dtype=BF16))
def halves_of_word_swapped(x):
    """The two 16-bit values of each packed word are stored in reverse order."""
    return (x * 0.5).view(32, 25, 2).flip(2).reshape(32, 50)


@kernel(lambda a, b: (a - b).abs(), normal((30, 64), (30, 64), dtype=F16))
def packed_abs_one_lane(a, b):
    """The sign mask covers one lane of each half2, so odd columns keep their sign."""
    return torch.where(torch.arange(64) % 2 == 0, (a - b).abs(), a - b)


def rmsprop(p, g, v, fresh=0.1):
    return p - 0.01 * g / (((1 - fresh) * v + fresh * g * g).sqrt() + 1e-8)


@kernel(rmsprop, normal((2000,), (2000,), then=lambda: (torch.rand(2000) + 0.1,)))
def second_moment_read_before_update(p, g, v):
    """The step uses the old second moment, without this gradient."""
    return rmsprop(p, g, v, 0)


@kernel(
    lambda p, u: p - 0.1 * p.norm() / u.norm() * u, lambda: (torch.randn(40, 50), torch.randn(40, 50) * 3)
)
def trust_ratio_inverted(p, u):
    """LAMB's trust ratio is |update| / |weight|, not its inverse."""
    return p - 0.1 * u.norm() / p.norm() * u


@kernel(lambda p, g: p - 1e-3 * g, normal((50, 60), (50, 60)))
def master_weights_from_model_copy(p, g):
    """The float32 master weights are read from their float16 copy."""
    return p.half().float() - 1e-3 * g


@kernel(lambda *g: torch.cat(g).norm(), normal((300,), (500,), (200,)))
def global_norm_adds_norms(*g):
    """The tensors' norms are added, not their squares."""
    return sum(t.norm() for t in g)


@kernel(lambda x: x.sum(0), normal((4, 1024), dtype=BF16))
def ring_reduce_stale_chunk(x):
    """Chunk 2, elements 512-767, is gathered before the last rank has added its part."""
    y = x.sum(0)
    y[512:768] = x[:3, 512:768].sum(0)
    return y


@kernel(lambda x: x.sum(1), lambda: (torch.rand(12, 6000).half(),))
def half_atomics_stall(x):
    """Terms are added one by one into float16, so the sum stalls at 2048."""
    total = torch.zeros(12, dtype=F16)
    for column in x.half().T:
        total += column
    return total


@kernel(lambda x: x.prod(1), normal((40, 12), mean=1, scale=0.9))
def product_by_logs_loses_sign(x):
    """The product is exp(sum(log|x|)), and its sign is not restored."""
    return x.abs().log().sum(1).exp()


def segment_scan(x, ids):
    return ((ids[:, None] == ids).tril() * x).sum(1)


@kernel(segment_scan, ints((120,), high=50, then=lambda: (torch.randint(0, 8, (120,)).sort()[0],)))
def segment_flag_one_late(x, ids):
    """The segmented scan resets one element after each segment's start."""
    return segment_scan(x, torch.cat([ids[:1], ids[:-1]]))


@kernel(lambda x: x.sort(1)[0], ints((10, 80), high=60000, dtype=I32))
def radix_sort_skips_low_digit(x):
    """The pass over the lowest byte is skipped, so keys with the same high byte stay unsorted."""
    return x.gather(1, (x >> 8).argsort(dim=1, stable=True))


@kernel(lambda x: x.argsort(1), normal((12, 40)))
def ranks_for_indices(x):
    """It gives each element's rank: the inverse of the sorting permutation."""
    return x.argsort(1).argsort(1)


@kernel(lambda x: torch.bincount((x // 10).clamp(max=9), minlength=10), ints((3000,), high=101))
def histogram_right_edge_open(x):
    """Values on the top edge, 100, are dropped and not counted in the last bin."""
    return torch.bincount(x[x < 100] // 10, minlength=10)


@kernel(lambda x: (x[..., None] >> torch.arange(48) & 1).sum(-1), ints((20, 30), high=2**48))
def popcount_low_word(x):
    """Only the low 32 bits are counted."""
    return (x[..., None] >> torch.arange(32) & 1).sum(-1)


@kernel(lambda x, w: F.conv2d(x, w, stride=2, padding=1), normal((2, 4, 16, 16), (8, 4, 3, 3), dtype=F16))
def strided_output_wrong_phase(x, w):
    """The dense result is subsampled from pixel 1, not pixel 0."""
    return F.conv2d(x, w, padding=1)[..., 1::2, 1::2].contiguous()


@kernel(F.conv2d, normal((2, 6, 12, 12), (8, 6, 3, 3), dtype=BF16))
def input_channels_rounded_to_vector(x, w):
    """Channels are read four at a time, so input channels 4 and 5 are left out."""
    return F.conv2d(x[:, :4], w[:, :4])


@kernel(lambda x, w: F.conv1d(F.pad(x, (8, 0)), w, groups=6), normal((2, 6, 64), (6, 1, 9)))
def fft_convolution_wraps(x, w):
    """The FFT is not zero-padded, so the first 8 outputs see the end of the sequence."""
    return F.conv1d(F.pad(x, (8, 0), mode="circular"), w, groups=6)


@kernel(lambda x: F.avg_pool2d(x, 2, ceil_mode=True), normal((2, 4, 11, 11), dtype=F16))
def partial_window_full_divisor(x):
    """Partial windows in the last row and column are divided by the full area, 4."""
    return F.avg_pool2d(F.pad(x, (0, 1, 0, 1)), 2)


@kernel(lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), lambda: (torch.rand(1, 3, 12, 12),))
def bicubic_overshoot_clamped(x):
    """The result is clamped to [0, 1], as for a normalised texture."""
    return F.interpolate(x, scale_factor=2, mode="bicubic").clamp(0, 1)


@kernel(lambda x, w: (x * w).sum(-1), lambda: (torch.rand(24, 32, 3), torch.tensor([0.299, 0.587, 0.114])))
def pixels_read_as_bgr(x, w):
    """The colour channels are read in reverse order."""
    return (x.flip(-1) * w).sum(-1)


def overlap(low, high, floor=0):
    return (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=floor).prod(-1)


@kernel(overlap, lambda: (low := torch.rand(40, 2) * 10, low + 3))
def box_overlap_unclamped(low, high):
    """The intersection's width and height are not clamped at zero for disjoint boxes."""
    return overlap(low, high, -torch.inf)


@kernel(lambda a: torch.linalg.cholesky(a), lambda: ((m := torch.randn(20, 40)) @ m.T + torch.eye(20),))
def upper_triangle_not_cleared(a):
    """The factor's upper triangle keeps the input's values and is not zeroed."""
    return torch.linalg.cholesky(a) + a.triu(1)


@kernel(lambda a: torch.linalg.det(a), normal((40, 4, 4)))
def determinant_ignores_pivots(a):
    """The sign of the LU's row swaps is left out, so some determinants are negated."""
    return torch.linalg.lu_factor(a)[0].diagonal(dim1=1, dim2=2).prod(1)


@kernel(lambda a: torch.linalg.matrix_exp(a), normal((6, 8, 8), scale=0.25))
def matrix_exponential_short_series(a):
    """The Taylor series stops at the fourth power, with no scaling and squaring."""
    return sum(a.matrix_power(n) / factorial for n, factorial in enumerate((1, 1, 2, 6, 24)))
