"""Faulty kernels of a transformer: attention, RoPE, caches, norms, losses and routing."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, F32, kernel, normal


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def attention(q, k, v):
    return scores(q, k).softmax(-1) @ v


def masked(q, k, v, keep):
    return scores(q, k).masked_fill(~keep, -torch.inf).softmax(-1) @ v


def lag(q, k):
    return torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2])[:, None] - torch.arange(k.shape[-2])


def causal(q, k, v):
    return masked(q, k, v, lag(q, k) >= 0)


def qkv(dtype, queries=80, keys=80, kv_heads=4, **options):
    return normal((2, 4, queries, 32), *[(2, kv_heads, keys, 32)] * 2, dtype=dtype, **options)


@kernel(attention, qkv(F16))
def flash_no_rescale(q, k, v):
    """The online softmax does not rescale its output accumulator when the running maximum grows."""
    s = scores(q, k)
    out = sum(
        (s[..., i : i + 32] - s[..., : i + 32].amax(-1, True)).exp() @ v[..., i : i + 32, :]
        for i in (0, 32, 64)
    )
    return out / (s - s.amax(-1, True)).exp().sum(-1, True)


@kernel(attention, qkv(BF16, keys=50))
def flash_padded_keys(q, k, v):
    """Keys are zero-padded from 50 to 64, and the padding is not masked out of the softmax."""
    return attention(q, F.pad(k, (0, 0, 0, 14)), F.pad(v, (0, 0, 0, 14)))


@kernel(attention, qkv(F32))
def flash_exp2(q, k, v):
    """The softmax uses exp2 without multiplying the scores by log2(e)."""
    p = scores(q, k).exp2()
    return p / p.sum(-1, True) @ v


@kernel(attention, qkv(F16, queries=1, keys=128))
def split_kv_plain_mean(q, k, v):
    """The two key splits are averaged, without their log-sum-exp weights."""
    return sum(attention(q, a, b) for a, b in zip(k.chunk(2, -2), v.chunk(2, -2), strict=True)) / 2


@kernel(causal, qkv(BF16, queries=16))
def causal_top_left(q, k, v):
    """The causal mask is aligned to the top left, not the bottom right."""
    return masked(q, k, v, torch.ones(16, 80, dtype=torch.bool).tril())


@kernel(causal, qkv(F32))
def causal_by_block(q, k, v):
    """The causal mask is applied to whole 16-wide blocks only, so diagonal blocks see the future."""
    block = torch.arange(80) // 16
    return masked(q, k, v, block[:, None] >= block)


@kernel(lambda q, k, v: masked(q, k, v, (lag(q, k) >= 0) & (lag(q, k) < 24)), qkv(F16))
def window_one_too_wide(q, k, v):
    """The sliding window holds 25 keys, not 24."""
    return masked(q, k, v, (lag(q, k) >= 0) & (lag(q, k) <= 24))


@kernel(
    lambda q, k, v: attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)), qkv(BF16, kv_heads=2)
)
def gqa_modulo(q, k, v):
    """Query head h reads KV head h % 2, not h // 2."""
    return attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))


@kernel(lambda q, k, v: (10 * (scores(q, k) / 10).tanh()).softmax(-1) @ v, qkv(F32, scale=2))
def softcap_ignored(q, k, v):
    """The tanh soft cap on the scores is left out."""
    return attention(q, k, v)


def ragged(q, k, v, lengths):
    return masked(q, k, v, torch.arange(k.shape[-2]) < lengths.view(-1, 1, 1, 1))


@kernel(ragged, qkv(F16, then=lambda: [torch.tensor([70, 33])]))
def first_length_for_all(q, k, v, lengths):
    """Every sequence is masked with the key length of the first."""
    return ragged(q, k, v, lengths[:1])


@kernel(lambda x: x.transpose(1, 2).flatten(2), normal((2, 4, 30, 16), dtype=BF16))
def heads_merged_untransposed(x):
    """Heads are merged by a reshape, without first swapping the head and token axes."""
    return x.reshape(2, 30, 64)


def angles(positions, base=10000.0):
    return positions[:, None] * base ** (-torch.arange(32, dtype=torch.float64) / 32)


def rotate(x, angle):
    a, b = x.chunk(2, -1)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope(x, positions):
    return rotate(x, angles(positions))


def tokens(dtype, start=0):
    return normal((4, 48, 64), dtype=dtype, then=lambda: [torch.arange(start, start + 48)])


@kernel(rope, tokens(F16))
def rope_interleaved(x, positions):
    """Adjacent channels are rotated as pairs, not channels half a head apart."""
    y = rope(torch.cat([x[..., ::2], x[..., 1::2]], -1), positions)
    return torch.stack(y.chunk(2, -1), -1).flatten(-2)


@kernel(rope, tokens(BF16, 100))
def rope_offset_lost(x, positions):
    """Positions count from 0 and ignore the cache offset of 100."""
    return rope(x, torch.arange(48))


@kernel(rope, tokens(F32, 1000))
def rope_bfloat16_positions(x, positions):
    """Positions are rounded to bfloat16."""
    return rope(x, positions.bfloat16().float())


@kernel(rope, tokens(F32))
def rope_in_place_hazard(x, positions):
    """The second half is computed from the first half after that has been overwritten."""
    a, angle = rope(x, positions)[..., :32], angles(positions).float()
    return torch.cat([a, x[..., 32:] * angle.cos() + a * angle.sin()], -1)


def append(cache, new, slots):
    return cache.index_copy(1, slots, new)


@kernel(append, normal((4, 64, 32), (4, 3, 32), dtype=F16, then=lambda: [torch.arange(20, 23)]))
def cache_slot_early(cache, new, slots):
    """New entries are written one slot too early."""
    return append(cache, new, slots - 1)


@kernel(append, normal((4, 64, 32), (4, 8, 32), dtype=BF16, then=lambda: [torch.arange(60, 68) % 64]))
def ring_wrap_dropped(cache, new, slots):
    """The four entries that wrap round the ring buffer are not written, so old values stay."""
    return append(cache, new[:, :4], slots[:4])


@kernel(
    lambda pages, table: pages[table].flatten(0, 1),
    normal((20, 16, 32), dtype=F16, then=lambda: [torch.randperm(20)[:6]]),
)
def pages_assumed_adjacent(pages, table):
    """Only the first entry of the block table is read, and later pages are taken to follow it."""
    return pages[(table[0] + torch.arange(6)) % 20].flatten(0, 1)


def rms(x, weight):
    return x * (x.square().mean(-1, True) + 1e-6).rsqrt() * weight


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


@kernel(rms, normal((40, 96), (96,), dtype=BF16))
def rms_padded_count(x, weight):
    """The mean square divides by the block size, 128, not the width, 96."""
    return x * (x.square().sum(-1, True) / 128 + 1e-6).rsqrt() * weight


@kernel(rms, normal((40, 96), (96,), scale=2e-3))
def rms_eps_outside(x, weight):
    """Epsilon is added after the square root."""
    return x / (x.square().mean(-1, True).sqrt() + 1e-6) * weight


@kernel(rms, normal((40, 96), (96,), dtype=F16, scale=90))
def rms_square_overflow(x, weight):
    """Squares are held in float16 and overflow, which zeroes their rows."""
    return x * (x.half().square().float().mean(-1, True) + 1e-6).rsqrt() * weight


@kernel(lambda x, w: rms(x, 1 + w), normal((40, 128), (128,), dtype=BF16, scale=0.3))
def rms_unit_offset_lost(x, weight):
    """It scales by weight, not 1 + weight."""
    return rms(x, weight)


@kernel(lambda x, r, w: (rms(x + r, w), x + r), normal((24, 128), (24, 128), (128,), dtype=F16))
def residual_not_updated(x, residual, weight):
    """The second output is the old residual, without x added."""
    return rms(x + residual, weight), residual.clone()


@kernel(layer_norm, normal((32, 200), mean=1000))
def variance_cancels(x):
    """The variance is E[x^2] - E[x]^2 in float32, which cancels at a large mean."""
    mean = x.mean(-1, True)
    return (x - mean) * (x.square().mean(-1, True) - mean.square() + 1e-5).rsqrt()


@kernel(layer_norm, normal((32, 100), dtype=F16, mean=2))
def padding_in_variance(x):
    """The 28 padded lanes each add (0 - mean)^2 to the variance."""
    mean = x.mean(-1, True)
    return (x - mean) * ((F.pad(x, (0, 28)) - mean).square().sum(-1, True) / 100 + 1e-5).rsqrt()


@kernel(lambda x: x.softmax(-1), normal((20, 300), dtype=BF16))
def softmax_per_block(x):
    """Each 128-wide block of a row is normalised by itself."""
    return torch.cat([block.softmax(-1) for block in x.split(128, -1)], -1)


@kernel(lambda x: x.logsumexp(-1), normal((64, 200), scale=30))
def logsumexp_unshifted(x):
    """The maximum is not subtracted, so exp overflows."""
    return x.exp().sum(-1).log()


def labelled(dtype):
    return normal(
        (64, 500), dtype=dtype, then=lambda: [torch.randint(500, (64,)).where(torch.rand(64) < 0.8, -100)]
    )


@kernel(lambda x, y: F.cross_entropy(x, y), labelled(F32))
def loss_counts_ignored(logits, target):
    """The mean divides by all targets, the ignored ones too."""
    return F.cross_entropy(logits, target, reduction="none").mean()


@kernel(lambda x, y: F.cross_entropy(x, y, reduction="none"), labelled(BF16))
def ignore_index_clamped(logits, target):
    """Ignored targets are clamped to class 0 and get its loss, not zero."""
    return F.cross_entropy(logits, target.clamp(min=0), reduction="none")


@kernel(
    lambda a, b: (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1), normal((48, 60), (48, 60))
)
def kl_reversed(a, b):
    """The two distributions are swapped."""
    return (b.softmax(-1) * (b.log_softmax(-1) - a.log_softmax(-1))).sum(-1)


@kernel(lambda x: F.silu(x[:, :96]) * x[:, 96:], normal((40, 192), dtype=BF16))
def swiglu_halves_swapped(x):
    """The gate and up halves are swapped."""
    return F.silu(x[:, 96:]) * x[:, :96]


@kernel(lambda x, b: F.gelu(x + b), normal((50, 120), (120,), dtype=F16))
def bias_after_activation(x, bias):
    """The bias is added after the GELU, not before."""
    return F.gelu(x) + bias


@kernel(lambda x: x.topk(2).values.softmax(-1), normal((100, 8)))
def router_not_renormalised(logits):
    """The top two routing weights are not renormalised to sum to 1."""
    return logits.softmax(-1).topk(2).values


def experts(x, weights, route):
    return torch.einsum("ti,tio->to", x, weights[route])


@kernel(experts, normal((96, 32), (4, 32, 40), dtype=BF16, then=lambda: [torch.randint(4, (96,))]))
def expert_capacity_drops(x, weights, route):
    """Tokens past an expert's 20th are dropped, and their rows are zero."""
    rank = F.one_hot(route, 4).cumsum(0).gather(1, route[:, None])
    return experts(x, weights, route).where(rank <= 20, 0)


@kernel(experts, normal((96, 32), (4, 32, 40), dtype=F16, then=lambda: [torch.randint(4, (96,))]))
def experts_left_sorted(x, weights, route):
    """Output rows stay sorted by expert and are not put back in token order."""
    return experts(x, weights, route)[route.argsort(stable=True)]
