"""Calls of JAX's and MLX's ops, as source text. A line `f g: f(a)` stands for one call of each name."""

import dataclasses

import numpy as np

import compmode
from compmode.engine.session import Session

SHARED = """
exp expm1 sin cos tan sinh cosh tanh atan arctan asinh arcsinh degrees radians negative positive square: xp.f(a)
abs sign floor ceil trunc round isnan isinf isfinite isposinf isneginf logical_not conj conjugate real imag: xp.f(a)
log log2 log10 log1p sqrt reciprocal: xp.f(p)
asin acos atanh arcsin arccos arctanh: xp.f(u)
acosh arccosh: xp.f(p + 1)
exp log tanh sqrt floor isnan isinf isfinite isposinf isneginf abs: xp.f(odd)
add subtract multiply divide maximum minimum logaddexp atan2 arctan2 remainder floor_divide divmod: xp.f(a, b)
equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor: xp.f(a, b)
isclose allclose array_equal: xp.f(a, b)
power pow: xp.f(p, b)
maximum minimum: xp.f(odd, 0)
add subtract multiply divide maximum greater equal: xp.f(tenths, 0.3)
add multiply less: xp.f(a, big)
add multiply matmul: xp.f(square, square32)
xp.round(a, 1)
xp.clip(a, -0.3, b), xp.clip(a, None, 0.3)
xp.where(m, a, b), xp.where(m, a, -1e9), xp.where(m, 1, 0.5)
a + b, a - b, a * b, a / b, a // b, a % b, p**b, a**2, a**3, p**-0.5, -a, +a, abs(a)
1 + a, 0.1 - a, 3 * a, 2 / a, 5 // a, 5 % a, 2**a
a < b, a <= b, a > b, a >= b, a == b, a != b
sum mean max min prod var std argmax argmin all any count_nonzero: xp.f(a), xp.f(t, axis=1, keepdims=True)
sum mean max var: xp.f(t, (0, -1)), xp.f(one)
sum mean max min prod var std argmax argmin all any cumsum cumprod: a.f(-1)
xp.var(a, axis=0, ddof=1), xp.sum(a, axis=()), xp.max(odd, -1), xp.argmax(tenths, -1), xp.sum(a[:0], 0)
cumsum cumprod sort argsort: xp.f(a), xp.f(tenths, axis=0)
xp.linalg.norm(a), xp.linalg.norm(t, axis=-1, keepdims=True), xp.linalg.norm(a, ord=1, axis=0)
a @ w, t @ w, v @ w, a @ v, xp.matmul(t, t.swapaxes(1, 2)), wide @ wide.T
xp.inner(a, b), xp.outer(v, v), xp.tensordot(t, w, 1), xp.tensordot(t, t, ([0, 2], [0, 2]))
xp.einsum("bij,jk->bik", t, w), xp.einsum("...j,...j", a, b), xp.einsum("ii->i", square)
xp.reshape(t, (-1, 8)), t.reshape(2, -1), t.reshape((6, 8)), t.flatten()
xp.transpose(t), t.transpose(1, 0, 2), t.transpose((2, 0, 1)), xp.permute_dims(t, (0, 2, 1)), t.T, t.mT
xp.swapaxes(t, 0, -1), xp.moveaxis(t, 0, 2), xp.matrix_transpose(t), xp.squeeze(t[:1]), t[:1].squeeze(0)
xp.expand_dims(a, (0, 2)), xp.broadcast_to(v, (3, 8)), xp.tile(a, (2, 1)), xp.repeat(a, 2, axis=1)
xp.roll(a, 3), xp.roll(a, -1, 1), xp.flip(t, 1), xp.split(a, 2, axis=1), xp.split(a, [1, 3]), xp.unstack(t, axis=1)
xp.diagonal(t, 1, 1, 2), a.diagonal(), xp.diag(v), xp.diag(a, 1), xp.tril(t), xp.triu(a, 2), list(t)
xp.pad(a, 1), xp.pad(a, ((1, 0), (2, 3)), constant_values=0.3), xp.pad(a, (1, 2), mode="edge")
xp.concatenate([a, b], axis=-1), xp.concat([square, square32]), xp.stack([a, b], 1), a.real, a.imag, a.conj()
a.astype(xp.float32), a.astype(xp.bfloat16), xp.astype(a, xp.float16), a.astype(xp.int32), a.astype(xp.bool_)
xp.asarray(a), a.round(), xp.zeros_like(a), xp.ones_like(a), xp.full_like(a, 0.3), xp.full((2, 3), 0.3, dtype)
xp.zeros((2, 3), dtype), xp.ones(3, dtype=dtype), xp.arange(0.5, 4, 0.25, dtype=dtype), xp.eye(3, dtype=dtype)
a[1], a[-1, 2], a[1:, ::2], a[::-1, 6:1:-2], t[..., None, 3], t[:, i], t[i, :, i], a[i[:, None], i], a[i[0]]
xp.take(a, i), xp.take(t, i, axis=-1), xp.take_along_axis(a, places, axis=1)
add subtract multiply divide: a.at[i].f(v), a.at[1:, 2].f(0.3)
"""

# These do not depend on the float type.
SHARED_ONCE = """
add subtract multiply divide floor_divide remainder maximum less: xp.f(n, k), xp.f(bytes_, 7)
bitwise_and bitwise_or bitwise_xor: xp.f(n, k), xp.f(m, ~m)
left_shift right_shift bitwise_left_shift bitwise_right_shift: xp.f(n, abs(k))
xp.bitwise_invert(n), ~bytes_, n & k, n | k, n ^ k, n << 3, n >> 1, n**2, -bytes_, bytes_ + bytes_, n * 123456789
words * 1654435761, words >> 7, words + words, words > 5, xp.sum(words), xp.max(words), xp.sort(words)
exp sqrt sum mean cumsum abs sign floor argmax var: xp.f(n)
xp.sum(m), xp.mean(m), xp.sum(bytes_), m + 1, m * 0.5, m + m, n / 3, n * 0.1, n.astype(xp.uint8), big.astype(xp.bfloat16)
xp.arange(5), xp.arange(2, 11, 3), xp.arange(0, 1, 0.1), xp.linspace(-1, 1, 7), xp.full((2,), 3), xp.tri(3, 4, 1)
xp.zeros(()), xp.ones((2,), xp.int32), xp.zeros((2,), xp.bool_), xp.zeros_like(a, dtype=xp.int32), xp.eye(2, 3, 1)
z * z, z + 1j, abs(z), xp.exp(z), z.real, z.imag, z.conj(), xp.sum(z), z @ z.T
"""

JAX = """
exp2 deg2rad rad2deg absolute around signbit: xp.f(a)
fmax fmin fmod mod hypot true_divide: xp.f(a, b)
xp.amax(a), xp.amin(a, 0), xp.sum(a, -1, xp.float32), xp.sum(a, where=m), xp.mean(a, -1, where=m)
xp.max(a, -1, where=m, initial=-5), xp.sort(tenths, descending=True), a.sort(), a.argsort(), a.clip(min=0)
a * weak, tenths > weak, a + np.float32(0.1), a * np.full(8, 0.1), xp.sin(np.arange(4.0) * 100.1), divmod(a, b), divmod(5, b)
xp.dot(t, w), a.dot(v), xp.dot(a, 2), xp.matmul(a, w, preferred_element_type=xp.float32, precision="highest"), np.ones(5) @ a
xp.ravel(t), t.ravel(), xp.copy(a), a.copy(), a.conjugate(), a.repeat(2), a.take(i), xp.array_split(v, 3), xp.array([a, b])
a[m], a[far], a.at[far].get(mode="fill"), xp.take(v, far), xp.take(v, far, mode="clip"), xp.take(v, far, mode="wrap")
a.at[far[:2]].set(1), a.at[far].add(v), a.at[::-2].set(v), a.at[m].set(0), a.at[i].max(v), a.at[i].min(v), a.at[0].mul(2)
relu relu6 sigmoid silu swish softplus log_sigmoid mish leaky_relu hard_tanh hard_swish hard_silu soft_sign: nn.f(a)
tanh gelu elu hard_sigmoid glu softmax log_softmax logsumexp standardize: nn.f(a)
nn.gelu(a, False), nn.leaky_relu(a, 0.2), nn.softmax(t, (0, 2)), nn.softmax(a, where=m), nn.log_softmax(a, 0, where=m)
nn.standardize(a, algorithm="stable"), nn.logsumexp(t, 1, keepdims=True), nn.one_hot(i, 4, dtype=dtype, axis=0), nn.softmax(wide)
nn.dot_product_attention(image, image[:, :, :3], image[:, :, 3:], is_causal=True)
nn.dot_product_attention(image, image, image, bias=square[:6, :6], mask=square[:6, :6] > 0, scale=0.3, local_window_size=(2, 1))
erf erfc erfinv expit logsumexp: special.f(u)
abs exp exp2 expm1 sin cos tan sinh cosh tanh asin acos atan asinh atanh erf erfc erf_inv log1p logistic: lax.f(u)
neg square sign floor ceil is_finite stop_gradient cumsum cumprod cummax cummin: lax.f(a)
log sqrt rsqrt reciprocal: lax.f(p)
add sub mul div rem max min atan2 eq ne lt le gt ge: lax.f(a, b)
lax.acosh(p + 1), lax.pow(p, b), lax.integer_pow(a, 3), lax.select(m, a, b), lax.clamp(-p, a, p), lax.cumsum(a, 1, reverse=True)
lax.convert_element_type(a, "float16"), lax.concatenate([a, b], 1), lax.rev(t, (0, 2)), lax.transpose(t, (1, 2, 0))
lax.reshape(a, (8, 5)), lax.broadcast_in_dim(a, (5, 2, 8), (0, 2)), lax.top_k(tenths, 3), lax.slice_in_dim(a, 1, None, 2, axis=1)
lax.dynamic_slice(a, (i[0], -2), (2, 3)), lax.dynamic_slice_in_dim(a, 7, 3, axis=1), lax.dynamic_update_slice(a, b[:2], (4, 0))
lax.dynamic_update_slice_in_dim(a, b[:, :2], 3, 1), lax.dot(a, w), lax.dot_general(t, t, (((2,), (2,)), ((1,), (1,))))
lax.conv_general_dilated(image, kernel, (2, 1), "SAME", None, (1, 2), ("NHWC", "OHWI", "NHWC")), lax.conv(t, t[..., :3], (2,), "VALID")
lax.conv_general_dilated(image, kernel[..., :2], (1, 1), ((2, -1), (0, 1)), (2, 1), None, ("NHWC", "OHWI", "NCHW"), 2)
lax.reduce_window(image, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"), lax.reduce_window(a, 0.0, lax.add, (1, 2))
"""

JAX_ONCE = """
xp.invert(n), xp.bitwise_not(m), lax.bitwise_not(n), lax.div(n[0], k), lax.rem(n[0], k), lax.real(z), lax.imag(z), lax.conj(z)
bitwise_and bitwise_or bitwise_xor: lax.f(n[0], k)
1 & n, 1 | n, 1 ^ n, 1 << abs(k), 64 >> abs(k), n @ n.T, odd.astype(xp.int32), (a * 100).astype(xp.uint8), a.astype(float)
xp.array([[1, 2.5], [3, 4]]), xp.asarray(np.arange(3)), xp.array([]), xp.zeros(2, float), m.sum(dtype=xp.float32)
float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e3m4 float8_e4m3 float4_e2m1fn: (a * 9).astype(xp.f), a.astype(xp.f) * b.astype(xp.f)
a.astype(xp.float8_e4m3fn) @ w.astype(xp.float8_e4m3fn), a.astype(xp.float8_e5m2).T.astype(xp.float32)
"""

MLX = """
erf erfinv sigmoid stop_gradient contiguous: xp.f(u)
abs square exp sin cos log log2 log10 log1p sqrt rsqrt reciprocal: p.f()
xp.rsqrt(p), xp.flatten(t, 1), xp.unflatten(a, 1, (2, -1)), t.moveaxis(0, 1), a.split(2, 1), v.diag(), xp.as_strided(a, (3, 2), (2, 1), 1)
softmax logsumexp: xp.f(a), xp.f(t, -1), xp.f(t, axis=(0, 2))
xp.softmax(wide, -1, precise=True), a.logsumexp(0), xp.add(a, b, stream=xp.cpu), xp.var(a, -1, True, 1)
cumsum cumprod: xp.f(a, 1, reverse=True, inclusive=False)
cummax cummin: xp.f(a, 1), a.f(0, reverse=True)
topk partition argpartition: xp.f(tenths, 3), xp.f(a, 2, axis=0), xp.f(a, 4, None)
xp.put_along_axis(a, places[:, :1], b[:, :1], 1), a.at[i].maximum(v), a.at[i].minimum(v), xp.addmm(v, a, square, 0.5, 2.0), a[[0, 2]]
iadd isub imul itruediv ifloordiv imod: operator.f(+a, b)
operator.ipow(+p, b), operator.imatmul(+a, square), operator.iadd(+square, square32), operator.iadd(+v, a)
operator.setitem(+a, 1, v), operator.setitem(+a, (..., slice(None, None, -2)), 0.3), operator.setitem(+a, m, 0), operator.setitem(+a, i[:2], v)
xp.conv1d(t, t, 2, 1), xp.conv2d(image, kernel, (2, 1), 1, (1, 2)), xp.conv2d(image, kernel[..., :2], groups=2), xp.conv3d(image[None], kernel[None, :2])
xp.conv_transpose1d(t, t, 2, 1, 1, 1), xp.conv_transpose2d(image, kernel, (2, 1), (1, 0), 2), xp.conv_transpose3d(image[None], kernel[None, :2])
xp.conv_general(image, kernel, 1, ([1, 0], [0, 2]), 1, 2, flip=True)
xp.dequantize(*packed), xp.quantized_matmul(wide[:, :128], *packed), xp.quantized_matmul(a[:, :4], *packed3, False, 32, 3)
xp.fast.rms_norm(a, v, 1e-5), xp.fast.rms_norm(wide, None, 1e-5), xp.fast.layer_norm(t, v, v, 1e-5), xp.fast.layer_norm(wide, None, None, eps=1e-6)
xp.fast.rope(t, 8, traditional=False, base=1e4, scale=1.0, offset=500), xp.fast.rope(image, 2, traditional=True, base=100, scale=0.5, offset=i[:2])
xp.fast.rope(t, 4, traditional=False, base=None, scale=1.0, offset=3, freqs=xp.array([1.0, 30.0]))
xp.fast.scaled_dot_product_attention(image[:, :, :2], image[:, :3], image[:, 3:], scale=0.5, mask="causal")
xp.fast.scaled_dot_product_attention(image, image, image, scale=0.5, mask=square[:6, :6], sinks=v[:6])
xp.fast.scaled_dot_product_attention(image, image, image, scale=0.5, mask=square[:6, :6] > -1, window_size=3)
relu relu2 relu6 sigmoid silu softplus log_sigmoid mish leaky_relu hard_tanh hardswish softsign: nn.f(a)
gelu gelu_approx gelu_fast_approx elu selu softmax log_softmax: nn.f(a)
nn.prelu(a, v), nn.leaky_relu(a, 0.2), nn.log_softmax(t, axis=1)
"""

MLX_ONCE = """
iand ior ixor ilshift irshift: operator.f(+n, abs(k))
"""


def calls(*tables):
    for line in filter(None, "".join(tables).splitlines()):
        names, _, call = line.partition(": ")
        if call and names.replace(" ", "_").isidentifier():
            yield from (
                call.replace(".f(", f".{name}(").replace(".f)", f".{name})") for name in names.split()
            )
        else:
            yield line


def arguments(array, dtype, seed=0):
    """`array` makes one of the library's from NumPy's."""
    random = np.random.default_rng(seed)
    floats = {
        "a": 2 * random.normal(size=(5, 8)),
        "b": random.normal(size=(5, 8)),
        "p": random.uniform(0.05, 9, (5, 8)),
        "u": random.uniform(-0.99, 0.99, (5, 8)),
        "tenths": random.integers(-5, 6, (5, 8)) / 10,
        "odd": [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 3e4],
        "one": random.normal(),
        **{
            name: random.normal(size=shape)
            for name, shape in dict(
                v=8,
                w=(8, 3),
                t=(2, 3, 8),
                square=(8, 8),
                wide=(4, 512),
                image=(2, 6, 6, 4),
                kernel=(6, 3, 3, 4),
            ).items()
        },
    }
    others = {
        "square32": random.normal(size=(8, 8)).astype(np.float32),
        "z": (random.normal(size=(3, 4)) + 1j * random.normal(size=(3, 4))).astype(np.complex64),
        "m": (random.random((5, 8)) < 0.6) | np.eye(5, 8, dtype=bool),
        "i": np.int32([1, 0, -1, 1]),
        "far": np.int32([2, 11, -20, -1]),
        "places": random.integers(0, 8, (5, 3), np.int32),
        "big": random.integers(250, 999, 8, np.int32),
        "n": random.integers(-50, 50, (5, 8), np.int32),
        "k": np.int32([1, -2, 3, -4, 5, -6, 7, 8]),
        "bytes_": random.integers(0, 256, 8, np.uint8),
        "words": random.integers(0, 2**32, 8, np.uint32),
    }
    return {
        **{name: array(np.asarray(values, np.float32)).astype(dtype) for name, values in floats.items()},
        **{name: array(values) for name, values in others.items()},
        "dtype": dtype,
        "np": np,
    }


def run_each(sources, names, monkeypatch):
    """The complaints about each call, and the names of the ops that they reached."""
    reached, complaints, execute = set(), {}, Session.execute
    monkeypatch.setattr(Session, "execute", lambda self, call: reached.add(call.name) or execute(self, call))
    with compmode.comparison_mode() as run:
        for source in sources:
            checked, mismatches, unchecked = run.checked, run.mismatch_count, run.unchecked
            eval(source, names)
            found = [*run.mismatches[mismatches:], *(u for u in run.unchecked if u not in unchecked)]
            if found or run.checked == checked:
                complaints[source] = found
    return complaints, reached


def missed_faults(sources, names, array_type, spoil, monkeypatch):
    """The ops that pass although `spoil` made their output wrong. Each op is spoilt once."""
    spoilt, missed, execute = set(), [], Session.execute

    def with_fault(session, call):
        def run():
            result = call.run()
            if call.name in spoilt or call.writes or not isinstance(result, array_type) or not result.size:
                return result
            spoilt.add(call.name)
            faulty.append(call.name)
            return spoil(result)

        faulty, before = [], session.run.culprit_count
        session.explains = False  # a diagnosis costs more than all the rest
        result = execute(session, dataclasses.replace(call, run=run))
        if faulty:
            missed.extend(faulty if session.run.culprit_count == before else ())
        return call.run() if faulty else result

    monkeypatch.setattr(Session, "execute", with_fault)
    with compmode.comparison_mode(levels="local"):
        for source in sources:
            eval(source, names)
    assert len(spoilt) > 100
    return missed
