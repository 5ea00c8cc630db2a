"""Faults in attention, positions, caches, norms, losses, routing and sampling."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, F32, kernel, normal

attend = F.scaled_dot_product_attention


def qkv(tokens, dtype, then=tuple):
    return normal(*[(2, 4, tokens, 32)] * 3, dtype=dtype, then=then)


def causal(q, k, v):
    return attend(q, k, v, is_causal=True)


def distance(tokens):
    return torch.arange(tokens)[:, None] - torch.arange(tokens)


@kernel(attend, qkv(40, F16))
def scale_from_model_width(q, k, v):
    """Scores are scaled by 1 / sqrt(128), the model's width, not 1 / sqrt(32)."""
    return attend(q, k, v, scale=128**-0.5)


@kernel(causal, qkv(36, BF16))
def causal_excludes_self(q, k, v):
    """The causal mask is strict, so no token sees itself."""
    return attend(q, k, v, distance(36) > 0)


@kernel(causal, qkv(30, F32))
def mask_after_softmax(q, k, v):
    """The causal mask is applied after the softmax, whose sum includes future keys."""
    return (q @ k.mT * 32**-0.5).softmax(-1).tril() @ v


@kernel(attend, qkv(28, F16, lambda: [torch.rand(28, 28) < 0.7]))
def boolean_mask_added(q, k, v, mask):
    """The boolean mask is added to the scores as 0 or 1."""
    return attend(q, k, v, mask.float())


@kernel(attend, qkv(48, BF16))
def values_one_stage_behind(q, k, v):
    """A missing barrier makes the last 16 keys use the previous block's values."""
    return attend(q, k, torch.cat([v[:, :, :32], v[:, :, 16:32]], 2))


@kernel(attend, normal(*[(1, 3, 24, 80)] * 3, dtype=F16))
def head_width_rounded_down(q, k, v):
    """The scores use only the first 64 of the 80 channels."""
    return attend(q[..., :64], k[..., :64], v, scale=80**-0.5)


def packed(q, k, v, document):
    return attend(q, k, v, (document[:, None] == document) & (distance(len(document)) >= 0))


@kernel(packed, qkv(45, BF16, lambda: [torch.arange(45) // 19]))
def documents_not_separated(q, k, v, document):
    """Packed documents attend to earlier documents."""
    return causal(q, k, v)


def alibi(q, k, v, slopes):
    return attend(q, k, v, -slopes[:, None, None] * distance(q.shape[2]).abs())


@kernel(alibi, qkv(26, F32, lambda: [0.5 ** torch.arange(1.0, 5)]))
def alibi_shard_offset_lost(q, k, v, slopes):
    """Heads 2 and 3 use the slopes of heads 0 and 1."""
    return alibi(q, k, v, slopes[:2].repeat(2))


def with_sink(q, k, v, sink):
    scores = q @ k.mT * 32**-0.5
    return (scores - scores.logsumexp(-1, True).logaddexp(sink[:, None, None])).exp() @ v


@kernel(with_sink, qkv(20, BF16, lambda: [(torch.randn(4) + 1).bfloat16()]))
def sink_left_out(q, k, v, sink):
    """The sink logit is left out of the softmax's denominator."""
    return attend(q, k, v)


@kernel(lambda q, k: (q @ k.mT * 0.2).logsumexp(-1), normal((4, 30, 24), (4, 50, 24)))
def statistic_left_in_base_two(q, k):
    """The log-sum-exp is left in base 2, so it is log2(e) times too large."""
    return (q @ k.mT * 0.2).logsumexp(-1) * 1.442695


@kernel(lambda p, grad: p.mT @ grad, normal((4, 32, 32), (4, 32, 24), dtype=BF16))
def value_gradient_untransposed(p, grad):
    """The value gradient multiplies by P, not by its transpose."""
    return p @ grad


@kernel(lambda grad: grad.unflatten(1, (2, 4)).sum(2), normal((2, 8, 20, 16), dtype=F16))
def shared_heads_averaged(grad):
    """The gradients of the four heads that share a KV head are averaged, not summed."""
    return grad.unflatten(1, (2, 4)).mean(2)


def rope(x, positions, base=5e5):
    half = x.shape[-1] // 2
    angle = positions[..., None] * base ** (-torch.arange(half, dtype=x.dtype) / half)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


@kernel(rope, normal((3, 40, 32), dtype=BF16, then=lambda: [torch.arange(40)]))
def rope_default_base(x, positions):
    """The frequencies use a base of 10,000, not 500,000."""
    return rope(x, positions, 1e4)


@kernel(rope, normal((2, 80, 32), dtype=F16, then=lambda: [torch.arange(80)]))
def rope_table_not_grown(x, positions):
    """The cached table has 64 positions, and later ones are clamped to 63."""
    return rope(x, positions.clamp(max=63))


@kernel(rope, normal((2, 24, 48), then=lambda: [torch.arange(24)]))
def rope_rotates_backwards(x, positions):
    """The sine has the wrong sign, so each pair rotates backwards."""
    return rope(x, -positions)


@kernel(
    lambda cache, beams: cache[beams],
    normal((6, 2, 12, 16), dtype=F16, then=lambda: [torch.tensor([1, 0, 0, 2, 5, 3])]),
)
def beams_reordered_in_place(cache, beams):
    """Beams are reordered in place, so some copy a beam that is already overwritten."""
    out = cache.clone()
    for beam, source in enumerate(beams.tolist()):
        out[beam] = out[source]
    return out


@kernel(
    lambda cache, new, slots: cache.index_put((slots[slots >= 0],), new[slots >= 0]),
    normal((40, 24), (6, 24), dtype=BF16, then=lambda: [torch.tensor([7, 8, 21, 22, 30, -1])]),
)
def padding_slot_written(cache, new, slots):
    """A padding token's slot of -1 is not skipped, and overwrites the cache's last row."""
    return cache.index_put((slots,), new)


@kernel(lambda x: x.view(20, 3, 4, 16).permute(1, 2, 0, 3).contiguous(), normal((20, 192), dtype=F16))
def fused_qkv_split_by_head(x):
    """The fused projection is read as (head, qkv), not (qkv, head)."""
    return x.view(20, 4, 3, 16).permute(2, 1, 0, 3).contiguous()


@kernel(lambda x, w, b: F.layer_norm(x, (72,), w, b), normal((26, 72), (72,), (72,), dtype=BF16, mean=0.5))
def norm_bias_before_weight(x, w, b):
    """The bias is added before the weight multiplies."""
    return (F.layer_norm(x, (72,)) + b) * w


@kernel(lambda x, eps: F.layer_norm(x, (64,), eps=eps), normal((20, 64), scale=0.01, then=lambda: [1e-6]))
def epsilon_hard_coded(x, eps):
    """Epsilon is fixed at 1e-5, though 1e-6 is passed."""
    return F.layer_norm(x, (64,), eps=1e-5)


@kernel(lambda x, w: F.rms_norm(x, (128,), w, 1e-6), normal((24, 128), (128,), dtype=F16))
def statistic_from_previous_row(x, w):
    """A race on shared memory gives every fourth row the previous row's 1 / rms."""
    inverse = (x.square().mean(1, True) + 1e-6).rsqrt()
    inverse[3::4] = inverse[2::4]
    return x * inverse * w


@kernel(lambda x: F.group_norm(x, 4), normal((2, 16, 5, 5), dtype=F16))
def groups_strided(x):
    """Channel c is put in group c % 4, not c // 4."""
    order = torch.arange(16).view(4, 4).T.flatten()
    return F.group_norm(x[:, order], 4)[:, order]


@kernel(lambda x, keep: x * keep / 0.9, normal((32, 60), dtype=BF16, then=lambda: [torch.rand(32, 60) < 0.9]))
def dropout_not_rescaled(x, keep):
    """Kept values are not divided by the keep probability, 0.9."""
    return x * keep


@kernel(F.gelu, normal((20, 128), dtype=F16, scale=2))
def quick_gelu_substituted(x):
    """It computes x * sigmoid(1.702 x), not the exact GELU."""
    return x * (1.702 * x).sigmoid()


def logits(dtype):
    return normal((36, 90), dtype=dtype, scale=2, then=lambda: [torch.randint(90, (36,))])


@kernel(lambda x, y: F.cross_entropy(x, y, reduction="none", label_smoothing=0.1), logits(F32))
def smoothing_ignored(x, y):
    """Label smoothing is left out."""
    return F.cross_entropy(x, y, reduction="none")


@kernel(lambda x, y: x.softmax(1) - F.one_hot(y, 90), logits(BF16))
def target_only_in_first_block(x, y):
    """The gradient subtracts 1 only for targets in the first 64-wide block."""
    return x.softmax(1) - F.one_hot(y, 90) * (y < 64)[:, None]


@kernel(lambda x, y: F.cross_entropy(x[:-1], y[1:]), logits(F32))
def labels_not_shifted(x, y):
    """Each position is scored against its own token, not the next."""
    return F.cross_entropy(x[:-1], y[:-1])


@kernel(lambda x: x.log_softmax(1), normal((16, 150), scale=6))
def log_of_padded_probability(x):
    """It computes log(softmax + 1e-8), which floors the small probabilities."""
    return (x.softmax(1) + 1e-8).log()


@kernel(
    lambda x, seen: torch.where(seen, torch.where(x > 0, x / 1.3, x * 1.3), x),
    normal((8, 200), dtype=F16, then=lambda: [torch.rand(8, 200) < 0.2]),
)
def penalty_divides_negatives(x, seen):
    """The repetition penalty divides negative logits too, where it should multiply."""
    return torch.where(seen, x / 1.3, x)


@kernel(
    lambda p: p.cumsum(1) - p < 0.8,
    lambda: ((torch.randn(24, 60) * 2).softmax(1).sort(descending=True).values,),
)
def nucleus_drops_crossing_token(p):
    """The top-p mask drops the token that crosses the threshold."""
    return p.cumsum(1) < 0.8


def experts(x, w, ids):
    return torch.einsum("ti,tio->to", x, w[ids])


@kernel(
    experts, normal((40, 24), (5, 24, 32), dtype=BF16, then=lambda: [torch.randint(5, (40,)).sort().values])
)
def one_expert_per_block(x, w, ids):
    """Each block of 8 tokens uses the expert of its first token."""
    return experts(x, w, ids[::8].repeat_interleave(8))


@kernel(
    lambda x, bias: x.sigmoid().gather(1, (x.sigmoid() + bias).topk(2).indices),
    normal((48, 8), (8,), scale=0.3),
)
def routing_bias_in_weights(x, bias):
    """The balancing bias, meant only for choosing experts, stays in the routing weights."""
    return (x.sigmoid() + bias).topk(2).values


def recurrence(x, gate, late=False):
    states = [torch.zeros_like(x[0])]
    for value, decay in zip(x, gate.sigmoid(), strict=True):
        states.append(decay * states[-1] + value * (decay if late else 1))
    return torch.stack(states[1:])


@kernel(recurrence, normal((30, 24), (30, 24), mean=1))
def decay_after_input(x, gate):
    """The state decays after the input is added, not before."""
    return recurrence(x, gate, late=True)


@kernel(lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, groups=12), normal((2, 12, 40), (12, 1, 4), dtype=BF16))
def causal_convolution_looks_ahead(x, w):
    """It pads by 2 and 1, not 3 and 0, so the output comes one step early."""
    return F.conv1d(F.pad(x, (2, 1)), w, groups=12)
