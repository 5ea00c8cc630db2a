"""Kernels that each need one of the judge's rules, beside faults that the rule must not excuse."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from .row import HEALTHY, IMPRECISE, NOTICED, RIGHT, WRONG, in_float32, replaced, watched, wrapped

aten = torch.ops.aten
under_compute = partial(wrapped, compute="float32")


def an_explanation_that_would_pass_anything():
    def divergence(student, teacher):
        return (teacher.exp() * (teacher - student)).sum() / len(teacher)

    teacher = torch.randn(8, 4096).mul(3).log_softmax(-1)
    args = (teacher + 0.05 * torch.randn_like(teacher)).log_softmax(-1).bfloat16(), teacher.bfloat16()
    yield "a small loss", RIGHT, wrapped, in_float32(divergence), divergence, *args
    yield "twice the loss", WRONG, wrapped, in_float32(lambda s, t: 2 * divergence(s, t)), divergence, *args
    yield "zero", WRONG, wrapped, lambda s, t: s.new_zeros(()), divergence, *args


def a_narrow_bias():
    def linear(x, w, b):
        return F.linear(x, w, b.to(x.dtype))

    args = torch.randn(32, 256), torch.randn(64, 256), torch.randn(64, dtype=torch.bfloat16)
    yield "float32", RIGHT, wrapped, linear, linear, *args
    yield (
        "a narrowed input",
        WRONG,
        wrapped,
        lambda x, w, b: linear(x.bfloat16().float(), w, b),
        linear,
        *args,
    )


def a_step_among_narrow_parameters():
    def gained(x, gain):
        return x * (1 + gain)

    yield "1 + gain", HEALTHY, wrapped, gained, gained, torch.randn(32, 256), torch.randn(256).bfloat16()


def a_narrowed_factor():
    def kernel(scores, values, out):
        return (scores.float().softmax(-1).bfloat16().float() @ values.float()).to(out)

    args = torch.randn(2, 64, 64).bfloat16()
    for out, grade in ((torch.bfloat16, RIGHT), (torch.float32, IMPRECISE)):
        yield f"to {out}", grade, wrapped, partial(kernel, out=out), lambda s, v: s.softmax(-1) @ v, *args


def float8_products():
    def attention(q, k, v, weights_in=None):
        weights = (q.float() @ k.float().mT / 32**0.5).softmax(-1)
        if weights_in:
            weights = (weights * 256).to(weights_in).float() / 256
        return weights @ v.float()

    def kernel(q, k, v, scale):
        return (attention(q, k, v, v.dtype) * scale).bfloat16()

    args = [torch.randn(2, 64, 32).to(torch.float8_e4m3fn) for _ in range(3)]
    yield "float8 weights", HEALTHY, wrapped, partial(kernel, scale=1.0), attention, *args
    yield "a wrong scale", WRONG, wrapped, partial(kernel, scale=1.1), attention, *args


def float8_weights():
    def linear(x, weight):
        return x.float() @ weight.float()

    def kernel(x, weight, cast):
        return linear(x.to(cast), weight).bfloat16()

    args = torch.randn(32, 128).bfloat16(), torch.randn(128, 64).to(torch.float8_e4m3fn)
    yield "beside bfloat16", RIGHT, wrapped, lambda x, w: kernel(x, w, x.dtype), linear, *args
    yield "the input cast to float8", WRONG, wrapped, lambda x, w: kernel(x, w, w.dtype), linear, *args


def long_sums():
    x = torch.full((4_000_000,), 0.1)
    yield "equal terms", RIGHT, replaced, aten.sum.default, aten.sum.default, x
    yield "equal terms, 0.4% off", NOTICED, replaced, aten.sum.default, lambda x: x.sum() * 1.004, x

    def one_by_one(x):
        return torch.from_numpy(x.numpy().cumsum(-1)[:, -1].copy())

    peaked = torch.rand(4, 30_000).mul(5e-8).index_fill(1, torch.tensor(0), 1.0)
    yield "swamped terms", HEALTHY, wrapped, one_by_one, lambda x: x.sum(-1), peaked
    yield "equal terms, one by one", HEALTHY, wrapped, one_by_one, lambda x: x.sum(-1), x[None, :20_000]

    def variance(x):
        return one_by_one((x - x.mean(-1, keepdim=True)).square()) / x.shape[-1]

    golden, sparse = partial(torch.var, dim=-1, correction=0), (torch.randn(8, 4096) - 2).relu()
    yield "a variance, one by one", HEALTHY, wrapped, variance, golden, sparse


def a_result_that_is_only_its_inputs_rounding():
    x, y = torch.randn(2, 64, 64).bfloat16()
    yield "addcmul", IMPRECISE, wrapped, lambda base, x, y: base + x * y, torch.addcmul, -x * y, x, y


def window(dtype, masked):
    offsets = torch.arange(64)[:, None] - torch.arange(64)
    return torch.zeros(64, 64, dtype=dtype).masked_fill((offsets < 0) | (offsets >= 16), masked)


def scores(query, key, mask):
    return query @ key.T * 32**-0.5 + mask


def values_among_masks():
    goldens = {"torch": scores, "NumPy": lambda *args: scores(*(x.numpy() for x in args))}
    for masked in (-1000, -1e4, -1e9, -3e38, 1e9):
        for dtype in (torch.float32, torch.bfloat16):
            args = *torch.randn(2, 64, 32).to(dtype), window(dtype, masked)
            for library, golden in goldens.items():
                label = f"{masked:g}, {dtype}, {library}"
                yield label, RIGHT, wrapped, in_float32(scores), golden, *args
                yield (
                    f"{label}, scaled",
                    WRONG,
                    wrapped,
                    lambda q, *rest: scores(q * 1.2, *rest),
                    golden,
                    *args,
                )


def a_few_values_beside_a_mask():
    x, error = torch.tensor([-1e30, 1.0, 2.0]), torch.tensor([0.0, 0.0, 0.01])
    yield "one is off", WRONG, wrapped, lambda x: x * 1.1 + error, lambda x: x * 1.1, x


def narrow_steps_among_masks():
    def centred(x, mask=0):
        return x - x.mean(-1, keepdim=True) + mask

    x = (torch.randn(64, 64) + 30).bfloat16()
    for masked in (0, -1e4, -1e9):
        yield f"{masked:g}", IMPRECISE, wrapped, centred, centred, x, window(torch.bfloat16, masked)
    large = x * 2**20
    large[:8] = torch.tensor([1.0, -1.0]).repeat(32)  # these rows come out exact
    yield "values that pass for masks", IMPRECISE, wrapped, centred, centred, large
    yield "the same under compute", WRONG, under_compute, centred, centred, large


def sentinels_of_many_sizes():
    def weighted(costs, weights):
        return costs * weights.sqrt()

    is_real = torch.rand(16, 256) < 0.1
    for dtype in (torch.float32, torch.bfloat16):
        args = torch.rand(16, 256).masked_fill(~is_real, 1e9).to(dtype), (torch.rand(256) + 0.5).to(dtype)
        yield f"{dtype}", RIGHT, wrapped, weighted, weighted, *args
        yield (
            f"{dtype}, unweighted",
            WRONG,
            wrapped,
            lambda x, w: weighted(x, w).where(~is_real, x),
            weighted,
            *args,
        )


def by_sigmoid(x):
    return 2 * torch.sigmoid(2 * x) - 1


def common_shortcuts():
    def by_logsumexp(x):
        return (x - x.logsumexp(-1, keepdim=True)).exp()

    x, softmax = torch.randn(256, 64), partial(torch.softmax, dim=-1)
    yield "softmax by logsumexp", IMPRECISE, under_compute, by_logsumexp, softmax, x * 60
    yield "the same, scaled", WRONG, under_compute, lambda x: by_logsumexp(x) * 1.0003, softmax, x * 60
    yield "tanh by exp", IMPRECISE, under_compute, by_sigmoid, torch.tanh, x * 0.05
    yield "the same, shifted", WRONG, under_compute, lambda x: by_sigmoid(x) + 3e-6, torch.tanh, x * 0.05
    yield "the same, with no digits left", WRONG, under_compute, by_sigmoid, torch.tanh, x * 1e-5


def small_values_in_16_bits():
    def averaged(moment, gradient):
        return moment * 0.99 + gradient * gradient * 0.01

    scale = torch.where(torch.arange(4096) < 3000, 1.0, 0.03)
    args = (torch.rand(4096) * scale**2).bfloat16(), (torch.randn(4096) * scale).bfloat16()
    yield "kept", HEALTHY, wrapped, averaged, averaged, *args
    yield (
        "many lost",
        WRONG,
        wrapped,
        lambda *args: averaged(*args) * (torch.arange(4096) < 3072),
        averaged,
        *args,
    )
    yield "a few lost near zero", HEALTHY, wrapped, by_sigmoid, torch.tanh, torch.randn(64, 256).bfloat16()


def rotary_angles():
    def rotate(x, dtype=torch.float32, step=0.37):
        return x * (torch.arange(2000, 2064).to(dtype).unsqueeze(1) * step).cos().to(x.dtype)

    x = torch.randn(64, 16).bfloat16()
    yield "in float32", HEALTHY, wrapped, rotate, rotate, x
    yield "in bfloat16", WRONG, wrapped, lambda x: rotate(x, torch.bfloat16), rotate, x
    yield "a wrong frequency", WRONG, wrapped, lambda x: rotate(x, step=0.370015), rotate, x


def numpy_goldens():
    x, halves = torch.rand(8, 2048), torch.arange(-9, 9) + 0.5
    yield (
        "a long sum",
        HEALTHY,
        wrapped,
        lambda x: torch.from_numpy(x.numpy().cumsum(-1)),
        lambda x: x.numpy().cumsum(-1),
        x,
    )
    yield "wrong ties", WRONG, wrapped, lambda x: (x + 0.5).floor(), lambda x: x.numpy().round(), halves


def a_peaked_spectrum():
    image = torch.rand(3, 128, 128).cfloat()
    yield "fft2", RIGHT, watched, lambda: torch.fft.fft2(image)


def narrow_steps_that_lose_much():
    x = torch.randn(64, 64).bfloat16()
    for shift, grade in ((8, IMPRECISE), (64, WRONG)):
        yield f"a shift of {shift}", grade, wrapped, *[lambda x, by: x + by - by] * 2, x, shift


def a_stale_bound():
    yield "clamp", WRONG, wrapped, torch.relu, lambda x: x.clamp(min=1e-7), torch.randn(64)


def a_step_function_of_rounded_values():
    def above(x, y):
        return (x * y > 1).to(x.dtype)

    x, y = (torch.rand(2, 64, 256) + 0.5).bfloat16()
    yield "a few flips", HEALTHY, wrapped, above, above, x, y
    yield "another threshold", WRONG, wrapped, lambda x, y: above(x, y * 1.1), above, x, y
    yield "a floor", HEALTHY, wrapped, *[lambda x, y: (x * y * 1.3).floor()] * 2, x, y


def errors_that_only_one_statistic_sees():
    a, b = torch.randn(200, 300), torch.randn(300, 200)
    exact, eps = a.double() @ b.double(), torch.finfo(a.dtype).eps
    sigma = 15 * eps * exact.std() * torch.randn(exact.shape).sign()  # about that of 300 terms in any order
    errors = {
        "RMS": 2 * sigma,
        "tail": 5 * sigma * (torch.rand(exact.shape) < 0.03),
        "slope": 12 * eps * exact,
    }
    for name, error in errors.items():
        yield name, WRONG, replaced, aten.mm.default, lambda a, b, error=error: (exact + error).float(), a, b


def normwise_algorithms():
    def by_fft(x, taps):
        return torch.fft.irfft(torch.fft.rfft(x, 1024) * torch.fft.rfft(taps, 1024))[: len(x)]

    def direct(x, taps):
        return np.convolve(x.numpy(), taps.numpy())[: len(x)]

    args = torch.randn(900) * torch.arange(900).div(-30).exp(), torch.randn(33)
    yield "an FFT convolution", IMPRECISE, wrapped, by_fft, direct, *args
    yield "the same in float16", WRONG, wrapped, lambda x, taps: by_fft(x.half().float(), taps), direct, *args

    def chunked(rates, x):
        total = rates.cumsum(-1)
        return ((total[:, None] - total[..., None]).clamp(max=0).exp().tril() @ x[..., None]).squeeze(-1)

    def recurrent(rates, x):
        states = [x[:, 0]]
        for step in range(1, x.shape[1]):
            states.append(states[-1] * (-rates[:, step]).exp() + x[:, step])
        return torch.stack(states, -1)

    rates = torch.rand(64, 16) / 2
    rates[:2, 0] = 150  # the later decays of these rows are differences of large running sums
    yield "a chunked scan", IMPRECISE, wrapped, chunked, recurrent, rates, torch.randn(64, 16)


def subnormals():
    def flushing(x):
        return x * (x.abs() >= torch.finfo(x.dtype).tiny) * 1e30

    yield "flushed inputs", RIGHT, wrapped, flushing, lambda x: x * 1e30, torch.randn(64) * 1e-38

    def product(a, b, size):
        terms = a.float()[..., None] * b.float()
        return terms.masked_fill(terms.abs() < size, 0).sum(1).bfloat16()

    for size, grade in ((1e-38, HEALTHY), (1e-34, WRONG)):
        a, b = torch.randn(2, 32, 32).bfloat16()
        a[:4] *= 1e-19  # as a saturated softmax leaves some gradients
        b[:, :8] *= size / 1e-19
        yield (
            f"terms below {size:g} flushed",
            grade,
            replaced,
            aten.mm.default,
            partial(product, size=size),
            a,
            b,
        )


def exact_work():
    x, halves = torch.randn(8, 8).bfloat16(), torch.arange(-9.0, 9.0)
    yield "a transpose, one ULP off", WRONG, wrapped, lambda x: x.T.nextafter(x.T * 2), lambda x: x.T, x
    yield (
        "halves rounded up",
        WRONG,
        wrapped,
        lambda x: (x / 2 + 0.5).floor(),
        lambda x: (x / 2).round(),
        halves,
    )
    op, weights = aten.add_.Tensor, torch.rand(64) + 1
    yield "a dropped update", WRONG, replaced, op, lambda p, step: p, weights, torch.full((64,), 3e-7)
