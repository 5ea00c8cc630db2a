"""jax.nn, compiled by XLA for the CPU, against torch's ops."""

import inspect
from functools import partial

import jax
import torch
import torch.nn.functional as F

from ...zoo.inputs import FLOATS
from .. import inputs
from ..case import Kernel
from ..mutation import mutants


def kernel(name, part, options, golden, make_args, dtypes=FLOATS, **substitutions):
    def run(*args):
        # JAX would reuse the trace of a function that it has seen, and so miss a mutation.
        compiled = jax.jit(lambda *arrays: inspect.unwrap(getattr(jax.nn, name))(*arrays, **options))
        return torch.from_dlpack(compiled(*map(jax.numpy.from_dlpack, args))).clone()

    changed = mutants(jax.nn, name, **substitutions)
    return Kernel(f"jax.{name}", part, run, golden, make_args, changed, dtypes, on_host=True)


def torch_attention(*qkv):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)


KERNELS = [
    kernel(
        "gelu",
        "a",
        {},
        partial(F.gelu, approximate="tanh"),
        inputs.activations,
        term_dropped=("x_arr + 0.044715 * (x_arr ** 3)", "x_arr"),
    ),
    kernel(
        "standardize",
        "a",
        {},
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda draw: (draw.values(24, 384),),
        eps_outside=("lax.rsqrt(variance + epsilon)", "(lax.rsqrt(variance) + epsilon)"),
    ),
    kernel("softplus", "a", {}, F.softplus, inputs.activations),
    kernel(
        "log_softmax",
        "b",
        {},
        partial(torch.log_softmax, dim=-1),
        inputs.logits,
        term_dropped=("shifted - shifted_logsumexp", "shifted"),
    ),
    kernel(
        "dot_product_attention",
        "b",
        {"is_causal": True},
        torch_attention,
        lambda draw: tuple(x.transpose(1, 2).contiguous() for x in inputs.query_key_value(draw)),
        dtypes=(torch.float32, torch.bfloat16),  # XLA refuses its float16 product on a CPU
        one_feature_more=("np.sqrt(H)", "np.sqrt(H + 1)"),
    ),
    kernel("silu", "b", {}, F.silu, inputs.activations),
]
