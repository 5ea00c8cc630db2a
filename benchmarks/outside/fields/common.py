"""The adapters, arguments and formulas that the groups share."""

import importlib

import jax
import torch

from ...zoo.inputs import FLOATS
from ..case import Kernel
from ..mutation import mutants

# For kernels whose small values underflow in float16.
WIDE_RANGE = (torch.float32, torch.bfloat16)


def field(prefix, part):
    """A maker of one field's kernels. They all run on the host, where their labels were checked."""

    def kernel(name, run, golden, make_args, mutants, dtypes=FLOATS):
        return Kernel(f"{prefix}.{name}", part, run, golden, make_args, mutants, dtypes, on_host=True)

    return kernel


def in_jax(function):
    def run(*args):
        # JAX would reuse the traces of the functions inside, and so miss a mutation.
        jax.clear_caches()
        arrays = [jax.numpy.from_dlpack(arg.contiguous()) for arg in args]
        return torch.from_dlpack(jax.jit(function)(*arrays)).clone()

    return run


def in_numpy(function):
    # SciPy may store in float64 what it has computed in float32.
    return lambda x: torch.tensor(function(x.numpy()), dtype=x.dtype)


def one_step(optimizer, names, step, **options):
    """An optimizer's update number `step`, from a parameter, its gradient and the named state."""

    def run(parameter, gradient, *state):
        parameter.grad = gradient
        instance = optimizer([parameter], foreach=False, **options)
        # torch counts the steps in the state, and pytorch-optimizer in the group.
        instance.state[parameter] = dict(zip(names, state, strict=True), step=torch.tensor(step - 1.0))
        instance.param_groups[0]["step"] = step - 1
        instance.step()
        parameter.grad = None
        return parameter, *state

    return run


def step_mutants(module, **substitutions):
    # torch.optim hides its modules behind their classes.
    owner = importlib.import_module(f"torch.optim.{module}")
    return mutants(owner, f"_single_tensor_{module.lstrip('_')}", **substitutions)


def uniform(draw, low, high, *shape):
    unit = torch.rand(shape, generator=draw.generator, dtype=torch.float64)
    return (low + (high - low) * unit).to(draw.dtype)


def picture(draw, *shape):
    """Smooth shading under noise, between 0 and 1."""
    rows, columns = torch.arange(shape[-2])[:, None], torch.arange(shape[-1])
    shading = 0.5 + 0.25 * torch.sin(rows / 5) * torch.cos(columns / 7)
    return (shading + draw.normal(*shape, std=0.15)).clamp(0, 1).to(draw.dtype)


def audio(draw, *shape):
    """Two tones over noise."""
    time = torch.arange(shape[-1])
    tones = 0.4 * torch.sin(0.07 * time + 1) + 0.2 * torch.sin(0.9 * time)
    return (tones + draw.normal(*shape, std=0.1)).to(draw.dtype)


def training_state(draw, shape=(48, 100), size=1e-3):
    """Weights, their gradient, and running means of it and of its square. Some rows get little gradient."""
    scale = size * 10 ** uniform(draw, -2, 0, shape[0], 1).double()
    gradient, mean = scale * draw.normal(*shape), scale * draw.normal(*shape, std=0.3)
    square = scale**2 * uniform(draw, 0.5, 1.5, *shape)
    return draw.normal(*shape, std=0.02), *(x.to(draw.dtype) for x in (gradient, mean, square))


def blend(old, new, decay):
    return decay * old + (1 - decay) * new


def resized(x, size, window):
    """Each new pixel is a mean of the old ones, weighted by a window that widens when the image shrinks."""

    def weights(old, new):
        centres = (torch.arange(new, dtype=x.dtype) + 0.5) * old / new - 0.5
        raw = window((centres[:, None] - torch.arange(old)).abs() / max(old / new, 1))
        return raw / raw.sum(1, keepdim=True)

    return weights(x.shape[-2], size[0]) @ x @ weights(x.shape[-1], size[1]).T


def filtered(x, taps):
    """An image under a separable filter, wherever the whole filter fits."""
    taps = taps / taps.sum()
    return (x.unfold(-1, len(taps), 1) @ taps).unfold(-2, len(taps), 1) @ taps


def bessel_i(order, x):
    """The power series of the modified Bessel function, which has converged for arguments up to 20."""
    term = total = (x / 2) ** order
    for k in range(1, 45):
        term = term * (x / 2) ** 2 / (k * (k + order))
        total = total + term
    return total
