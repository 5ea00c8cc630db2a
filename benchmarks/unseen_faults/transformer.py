"""Faults in wrapped kernels: attention, caches, norms, losses, routing and recurrences."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, F32, kernel, normal


def qkv(dtype=F32, scale=1.0, then=tuple):
    return normal(*[(2, 4, 48, 32)] * 3, dtype=dtype, scale=scale, then=then)


def scores(q, k):
    return q @ k.mT / q.shape[-1] ** 0.5


def attend(q, k, v, bias=0):
    return (scores(q, k) + bias).softmax(-1) @ v


def masked(q, k, v, keep):
    return scores(q, k).masked_fill(~keep, -torch.inf).softmax(-1) @ v


def rms(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def labelled(dtype=F32):
    return normal((48, 96), dtype=dtype, scale=2, then=lambda: (torch.randint(0, 96, (48,)),))


def losses(x, target):
    return F.cross_entropy(x, target, reduction="none")


@kernel(attend, qkv(F16))
def scale_on_both_operands(q, k, v):
    """Both q and k are scaled by 1 / sqrt(d), so the scores are divided by d."""
    return attend(q / 32**0.5, k, v)


@kernel(attend, qkv(BF16))
def denominator_of_last_block(q, k, v):
    """The softmax's running sum is overwritten, so it holds only the last 16 keys."""
    p = scores(q, k).softmax(-1)
    return p @ v / p[..., 32:].sum(-1, keepdim=True)


@kernel(attend, qkv())
def probabilities_in_float8(q, k, v):
    """The probabilities are rounded to float8 e5m2 before they multiply the values."""
    return scores(q, k).softmax(-1).to(torch.float8_e5m2).float() @ v


@kernel(attend, qkv(F16, then=lambda: (torch.randn(4, 48, 48).half(),)))
def bias_scaled_with_scores(q, k, v, bias):
    """The bias is added before the scaling by 1 / sqrt(d), and is scaled too."""
    return attend(q, k, v, bias / 32**0.5)


@kernel(attend, qkv(then=lambda: (torch.randn(48, 48),)))
def relative_bias_transposed(q, k, v, bias):
    """The bias is indexed (key, query), not (query, key)."""
    return attend(q, k, v, bias.T)


@kernel(
    lambda *a: masked(*a).nan_to_num(),
    qkv(BF16, then=lambda: (torch.ones(48, 48).tril().bool() & (torch.arange(48) >= 5),)),
)
def empty_rows_attend_uniformly(q, k, v, keep):
    """The mask is a finite -1e30, so the five fully masked queries get the mean of v, not zero."""
    return scores(q, k).masked_fill(~keep, -1e30).softmax(-1) @ v


@kernel(masked, qkv(F16, then=lambda: (torch.ones(48, 48).tril().triu(-7).bool(),)))
def masked_first_block_poisons(q, k, v, keep):
    """Where the first 16 keys are all masked, the online softmax takes -inf - -inf: NaN."""
    return masked(q, k, v, keep).masked_fill(~keep[:, :16].any(1, keepdim=True), torch.nan)


@kernel(masked, qkv(then=lambda: (torch.ones(48, 48).tril().bool() | (torch.arange(48) < 12),)))
def prefix_treated_as_causal(q, k, v, keep):
    """A causal fast path is taken, so the 12-token prefix is not bidirectional."""
    return masked(q, k, v, keep.tril())


def query_gradient(q, k, v, g, scale=32**-0.5):
    p, dp = scores(q, k).softmax(-1), g @ v.mT
    return p * (dp - (p * dp).sum(-1, keepdim=True)) @ k * scale


@kernel(query_gradient, normal(*[(2, 40, 32)] * 4, dtype=BF16))
def query_gradient_unscaled(q, k, v, g):
    """The query gradient lacks its factor 1 / sqrt(32)."""
    return query_gradient(q, k, v, g, 1)


def rope(x, positions):
    half = x.shape[-1] // 2
    angle = positions[:, None] * 1e4 ** -(torch.arange(half, dtype=x.dtype) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


@kernel(
    lambda x, p: torch.cat([rope(x[..., :16], p), x[..., 16:]], -1),
    normal((4, 24, 64), dtype=F16, then=lambda: (torch.arange(24),)),
)
def partial_rotary_rotates_all(x, positions):
    """The rotary width of 16 is ignored, and all 64 channels are rotated."""
    return rope(x, positions)


@kernel(rope, normal((8, 8, 32), dtype=BF16, then=lambda: (torch.arange(8),)))
def rope_position_from_head(x, positions):
    """The position is indexed by the head, not by the token."""
    return rope(x.transpose(0, 1), positions).transpose(0, 1).contiguous()


def sinusoid(t):
    angle = t[:, None] * 1e4 ** -(torch.arange(16, dtype=t.dtype) / 16)
    return torch.cat([angle.sin(), angle.cos()], 1)


@kernel(sinusoid, lambda: (torch.rand(30) * 20,))
def cosines_before_sines(t):
    """The cosine half comes before the sine half."""
    return sinusoid(t).roll(16, 1)


def append(cache, new, at):
    return cache.index_put((torch.arange(len(at)), at), new)


@kernel(append, normal((6, 32, 16), (6, 16), dtype=F16, then=lambda: (torch.tensor([3, 9, 20, 14, 7, 11]),)))
def append_at_longest_length(cache, new, at):
    """Every sequence appends at the batch's longest length, not at its own."""
    return append(cache, new, at.max().expand(6))


@kernel(
    lambda pool, table: pool[table], normal((300, 4, 8), dtype=BF16, then=lambda: (torch.randperm(300)[:40],))
)
def page_ids_in_a_byte(pool, table):
    """Page ids are held in eight bits, so those from 256 wrap round."""
    return pool[table % 256]


@kernel(lambda w, ids: w[ids], normal((64, 24), then=lambda: (torch.randint(0, 64, (50,)),)))
def foreign_ids_not_masked(w, ids):
    """Each of two vocabulary shards adds its row 0 for the ids that it does not own."""
    return w[ids] + torch.where(ids[:, None] < 32, w[32], w[0])


@kernel(rms, normal((24, 128), (128,), dtype=BF16))
def norm_statistic_per_shard(x, w):
    """Each half of a row is normalised by its own mean square: the all-reduce is missing."""
    return rms(x.view(24, 2, 64), w.view(2, 64)).flatten(1)


@kernel(rms, normal((24, 96), (96,), dtype=F16, mean=0.5))
def rms_subtracts_mean(x, w):
    """It shares the layer norm's path, and subtracts the mean."""
    return rms(x - x.mean(-1, keepdim=True), w)


@kernel(rms, normal((24, 96), (96,)))
def weight_inside_statistic(x, w):
    """The weight is applied before the norm, so it enters the mean square."""
    return rms(x * w, 1)


@kernel(lambda x: F.layer_norm(x, (80,)), normal((32, 80), scale=1.5))
def norm_divides_by_variance(x):
    """It divides by the variance, without the square root."""
    return (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5)


@kernel(lambda x, g: (g * rms(x, 1)).sum(0), normal((64, 48), (64, 48)))
def weight_gradient_of_raw_input(x, g):
    """The norm's weight gradient uses the input, not the normalised input."""
    return (g * x).sum(0)


@kernel(lambda x, s, b: x * (1 + s[:, None]) + b[:, None], normal((3, 20, 32), (3, 32), (3, 32), dtype=BF16))
def modulation_operands_swapped(x, scale, shift):
    """The adaptive norm's scale and shift are swapped."""
    return x * (1 + shift[:, None]) + scale[:, None]


@kernel(lambda a, b: F.silu(a) * b, normal((32, 96), (32, 96), dtype=F16))
def gate_uses_gelu(a, b):
    """The gate's activation is GELU, not SiLU."""
    return F.gelu(a) * b


@kernel(lambda x: F.gelu(x, approximate="tanh"), normal((40, 64), scale=2))
def gelu_cubic_mistyped(x):
    """The cubic coefficient is 0.44715, not 0.044715."""
    return x / 2 * (1 + (0.7978845608 * (x + 0.44715 * x**3)).tanh())


@kernel(lambda x: x.softmax(1), normal((20, 96), dtype=F16, scale=2))
def softmax_maximum_per_warp(x):
    """Each 32-wide warp subtracts its own maximum, and the parts are never rescaled."""
    warps = x.view(20, 3, 32)
    return (warps - warps.amax(2, keepdim=True)).flatten(1).softmax(1)


@kernel(losses, labelled())
def softmax_applied_twice(x, target):
    """The loss is given probabilities and takes them for logits."""
    return losses(x.softmax(1), target)


@kernel(losses, labelled(BF16))
def loss_maximum_not_added_back(x, target):
    """The row's maximum is subtracted for the log-sum-exp and not added back."""
    return losses(x, target) - x.amax(1)


@kernel(lambda x, t: losses(x, t).mean(), labelled())
def mean_of_uneven_chunk_means(x, target):
    """The means of chunks of 40 and 8 tokens are averaged with equal weight."""
    return sum(chunk.mean() for chunk in losses(x, target).split(40)) / 2


@kernel(
    lambda x, t, w: F.binary_cross_entropy_with_logits(x, t, pos_weight=w, reduction="none"),
    normal((40, 20), then=lambda: (torch.randint(0, 2, (40, 20)).float(), torch.rand(20) + 1.5)),
)
def positive_weight_on_both_terms(x, target, w):
    """The weight of the positives multiplies the negatives' loss too."""
    return F.binary_cross_entropy_with_logits(x, target, w, reduction="none")


@kernel(lambda x: x >= x.topk(8)[0][:, -1:], normal((20, 100)))
def topk_threshold_strict(x):
    """The comparison with the k-th value is strict, so 7 tokens are kept, not 8."""
    return x > x.topk(8)[0][:, -1:]


@kernel(
    lambda x, ids: x.scatter_add(1, ids, torch.full_like(x[:, :30], -0.5)),
    normal((8, 60), then=lambda: (torch.randint(0, 60, (8, 30)),)),
)
def penalty_counts_kept_from_last_request(x, ids):
    """Slot 5's token counts are not reset, so it also pays for an earlier request's tokens."""
    y = x.scatter_add(1, ids, torch.full((8, 30), -0.5))
    y[5] -= 0.5 * torch.bincount(torch.arange(12) ** 2 % 60, minlength=60)
    return y


def combine(y, w):
    return (y * w[..., None]).sum(1)


@kernel(combine, normal((40, 2, 32), dtype=BF16, then=lambda: (torch.randn(40, 2).softmax(1).bfloat16(),)))
def routing_weight_applied_twice(y, w):
    """The routing weight is applied both on dispatch and on combine, so it is squared."""
    return combine(y, w * w)


def experts(x, w, ids):
    return torch.einsum("ti,tio->to", x, w[ids])


@kernel(
    experts,
    normal(
        (48, 16), (5, 16, 24), dtype=F16, then=lambda: (torch.tensor([0, 1, 3, 4]).repeat_interleave(12),)
    ),
)
def empty_expert_shifts_weights(x, w, ids):
    """Expert 2 has no tokens and is skipped, so later groups use the previous expert's weights."""
    return experts(x, w, ids.unique(return_inverse=True)[1])


def recur(x, decay):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(decay[:, t] * states[-1] + x[:, t])
    return torch.stack(states, 1)


@kernel(recur, normal((2, 48, 16), then=lambda: (torch.rand(2, 48, 16) * 0.3 + 0.65,)))
def chunk_state_not_decayed(x, decay):
    """The state carried into the second chunk, from step 32, is added without decay."""
    head = recur(x[:, :32], decay[:, :32])
    return torch.cat([head, recur(x[:, 32:], decay[:, 32:]) + head[:, -1:]], 1)


def lstm(gates, cell):
    i, f, g, o = gates.unbind(1)
    return o.sigmoid() * (f.sigmoid() * cell + i.sigmoid() * g.tanh()).tanh()


@kernel(lstm, normal((16, 4, 40), (16, 40), dtype=F16))
def lstm_gate_order(gates, cell):
    """The gates are read as i, g, f, o, not i, f, g, o."""
    return lstm(gates[:, [0, 2, 1, 3]], cell)
