"""Other faulty kernels: matmuls, quantizers, optimizers, scans, sorts, convolutions and integer work."""

import torch
import torch.nn.functional as F

from .harness import BF16, F16, F32, ints, kernel, normal


def matmul(a, b):
    return a @ b


@kernel(matmul, normal((70, 100), (100, 90), dtype=F16))
def k_loop_floor(a, b):
    """The K loop runs floor(100 / 32) times and leaves out the last 4 terms."""
    return a[:, :96] @ b[:96]


@kernel(matmul, normal((96, 128), (128, 96)))
def split_k_lost_update(a, b):
    """In the tile at rows 32-63 and columns 64-95, a race loses the first half of the K sum."""
    out = a @ b
    out[32:64, 64:] = a[32:64, 64:] @ b[64:, 64:]
    return out


@kernel(matmul, normal((64, 128), (128, 80), dtype=BF16))
def stale_double_buffer(a, b):
    """The last 32-deep K step reads the previous step's tile of b."""
    return a @ torch.cat([b[:96], b[64:96]])


@kernel(matmul, normal((16, 2048), (2048, 24), dtype=BF16, mean=0.5))
def bfloat16_accumulator(a, b):
    """The accumulator is rounded to bfloat16 after every 4 terms."""
    out = torch.zeros(16, 24)
    for i in range(0, 2048, 4):
        out = (out + a[:, i : i + 4] @ b[i : i + 4]).bfloat16().float()
    return out


@kernel(lambda x, w, b: x @ w + b, normal((48, 128), (128, 72), (72,), dtype=F16))
def bias_on_every_rank(x, w, bias):
    """Each of four K shards adds the bias, so it is added four times."""
    return sum(a @ b + bias for a, b in zip(x.chunk(4, 1), w.chunk(4), strict=True))


@kernel(
    lambda x, w, a, b: x @ w + 0.25 * (x @ a @ b), normal((32, 64), (64, 48), (64, 8), (8, 48), dtype=BF16)
)
def lora_scale_lost(x, w, a, b):
    """The low-rank term is not multiplied by 0.25."""
    return x @ w + x @ a @ b


def quantize(x):
    return (x * 32).round().clamp(-128, 127).to(torch.int8)


@kernel(quantize, normal((60, 100)))
def quantize_truncates(x):
    """It rounds toward zero, not to nearest."""
    return (x * 32).clamp(-128, 127).to(torch.int8)


@kernel(quantize, normal((60, 100), dtype=F16, scale=2))
def quantize_wraps(x):
    """Values outside int8 wrap round and do not saturate."""
    return (x * 32).round().int().to(torch.int8)


def unpack(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


@kernel(unpack, ints((48, 64), high=256, dtype=torch.uint8))
def nibbles_swapped(packed):
    """The high nibble is unpacked before the low one, which swaps adjacent columns."""
    return torch.stack([packed >> 4, packed & 15], -1).flatten(-2)


def dequantize(q, scales, zeros):
    return (q - zeros).to(scales.dtype) * scales.repeat_interleave(32, 1)


def groups(dtype):
    return ints(
        (40, 128),
        high=16,
        dtype=torch.int8,
        then=lambda: [(torch.rand(40, 4) + 0.1).to(dtype), torch.randint(6, 10, (40, 1), dtype=torch.int8)],
    )


@kernel(dequantize, groups(F16))
def zero_point_plus_one(q, scales, zeros):
    """Each zero point is one too large."""
    return dequantize(q, scales, zeros + 1)


@kernel(dequantize, groups(BF16))
def group_size_doubled(q, scales, zeros):
    """Scales are indexed with a group size of 64, not 32."""
    return dequantize(q, scales[:, [0, 0, 1, 1]], zeros)


@kernel(lambda a, b: a.int() @ b.int(), ints((24, 64), (64, 32), low=-128, high=128, dtype=torch.int8))
def accumulator_saturates(a, b):
    """The integer accumulator saturates to int16 after every pair of products."""
    out = torch.zeros(24, 32, dtype=torch.int32)
    for i in range(0, 64, 2):
        out = (out + a[:, i : i + 2].int() @ b[i : i + 2].int()).clamp(-32768, 32767)
    return out


def adamw(p, g, m, v, step, decay=0.1):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p * (1 - 0.01 * decay) - 0.01 * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)


STATE = normal(*[(50, 60)] * 3, then=lambda: [torch.rand(50, 60) * 0.01, 3])


@kernel(adamw, STATE)
def adam_stale_step(p, g, m, v, step):
    """The bias corrections use the previous step's count."""
    return adamw(p, g, m, v, step - 1)


@kernel(adamw, STATE)
def adam_coupled_decay(p, g, m, v, step):
    """Weight decay is added to the gradient, as in Adam, and not applied to the parameter."""
    return adamw(p, g + 0.1 * p, m, v, step, 0)


@kernel(lambda g: g * (1 / g.norm(dim=-1, keepdim=True)).clamp(max=1), normal((60, 64), scale=0.125))
def clip_scales_up(g):
    """The clipping factor is not capped at 1, so short rows are scaled up."""
    return g / g.norm(dim=-1, keepdim=True)


@kernel(lambda x: x.cumsum(-1), normal((12, 300)))
def scan_carry_one_block(x):
    """Each 64-wide block adds the total of the previous block only, not of all earlier ones."""
    blocks = [block.cumsum(-1) for block in x.split(64, -1)]
    return torch.cat([b + (blocks[i - 1][:, -1:] if i else 0) for i, b in enumerate(blocks)], -1)


@kernel(lambda n: n.cumsum(0) - n, ints((200,), high=30))
def offsets_inclusive(counts):
    """The prefix sum is inclusive, not exclusive."""
    return counts.cumsum(0)


def recur(x, gate, state=0):
    return torch.stack([state := g.sigmoid() * state + u for u, g in zip(x, gate, strict=True)])


@kernel(recur, normal((64, 48), (64, 48), dtype=BF16))
def state_leaks_in(x, gate):
    """The recurrence starts from the state that an earlier call left, not zero."""
    return recur(x, gate, torch.linspace(-3, 3, 48))


@kernel(lambda x: x.sort().values, normal((16, 128)))
def sort_by_raw_bits(x):
    """Floats are sorted as signed integers, so the negative ones come in reverse order."""
    return x.view(torch.int32).sort().values.view(F32)


@kernel(lambda x: x.topk(8).values, normal((30, 256), dtype=F16))
def topk_one_per_block(x):
    """Each 32-wide block offers only its maximum to the top 8."""
    return x.unflatten(-1, (8, 32)).amax(-1).topk(8).values


@kernel(lambda x: x.argmax(-1), normal((50, 512), dtype=BF16))
def argmax_block_local(x):
    """The index is relative to its 128-wide block: the block's offset is not added."""
    return x.argmax(-1) % 128


@kernel(lambda x: x.amax(-1), normal((80, 20), dtype=F16, mean=-2))
def max_starts_at_zero(x):
    """The running maximum starts at 0, not at minus infinity."""
    return x.amax(-1).clamp(min=0)


@kernel(lambda x, w: F.conv1d(F.pad(x, (3, 0)), w, groups=16), normal((3, 16, 50), (16, 1, 4), dtype=BF16))
def halo_from_previous_row(x, w):
    """The left padding holds the end of the previous channel, not zeros."""
    return F.conv1d(torch.cat([x.roll(1, 1)[..., -3:], x], -1), w, groups=16)


@kernel(lambda x, w: F.conv2d(x, w, padding=1), normal((2, 6, 14, 14), (8, 6, 3, 3), dtype=F16))
def filter_layout(x, w):
    """Weights stored as OIHW are read as OHWI."""
    return F.conv2d(x, w.reshape(8, 3, 3, 6).permute(0, 3, 1, 2), padding=1)


@kernel(lambda ids: torch.bincount(ids, minlength=40), ints((2048,), high=40))
def histogram_not_atomic(ids):
    """Equal ids within a warp of 32 count once, because the increment is not atomic."""
    return F.one_hot(ids, 40).view(-1, 32, 40).amax(1).sum(0)


@kernel(
    lambda table, ids: table[ids], normal((3000, 16), dtype=F16, then=lambda: [torch.randint(3000, (120,))])
)
def ids_through_float16(table, ids):
    """Indices pass through float16, so odd ones above 2048 read a neighbouring row."""
    return table[ids.half().long().clamp(max=2999)]


@kernel(lambda x: (x >> 7) ^ x, ints((40, 50), low=-(2**31), high=2**31, dtype=torch.int32))
def logical_shift(x):
    """The right shift fills with zeros, not with the sign bit."""
    return ((x >> 7) & (2**25 - 1)) ^ x


@kernel(lambda n: torch.arange(64) < n[:, None], ints((30,), low=1, high=64))
def length_mask_inclusive(lengths):
    """The mask tests position <= length, not position < length."""
    return torch.arange(64) <= lengths[:, None]


@kernel(lambda m: m.any(-1), lambda: [torch.rand(90, 70) < 0.02])
def any_is_parity(mask):
    """The flags are summed in one bit, so an even count gives False."""
    return mask.sum(-1) % 2 == 1


@kernel(lambda x, keep: x.where(keep, 0), lambda: [(x := torch.randn(40, 60).log().half()), x.isfinite()])
def mask_by_multiplying(x, keep):
    """It multiplies by the mask and does not select, so masked NaNs get through."""
    return x * keep
