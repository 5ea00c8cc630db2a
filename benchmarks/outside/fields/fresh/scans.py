"""Recurrences, running products, and integrals and differences along an axis."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch.distributions import CorrCholeskyTransform
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRglru
from transformers.models.rwkv import modeling_rwkv

from ...mutation import mutants
from ..common import WIDE_RANGE, audio, field, in_jax, uniform

kernel = field("scans", "a")


def slopes(y):
    inner = (y[:, 2:] - y[:, :-2]) / 2
    return torch.cat([y[:, :2].diff(), inner, y[:, -2:].diff()], 1) / 0.1


def uneven_samples(draw):
    return uniform(draw, 0, 2, 60, 80), uniform(draw, 0.5, 1.5, 80).double().cumsum(0).to(draw.dtype)


def correlation_factor(x):
    """Each entry of a row takes a share of the length that the earlier ones have left."""
    shares = torch.eye(12, dtype=x.dtype).repeat(len(x), 1, 1)
    rows, columns = torch.tril_indices(12, 12, -1)
    shares[:, rows, columns] = x.tanh()
    return shares * F.pad((1 - shares[..., :-1] ** 2).cumprod(-1), (1, 0), value=1).sqrt()


def gated_scan(x, gate, reset):
    # The method does not use its instance.
    return RecurrentGemmaRglru._rnn_scan(None, x, gate, reset, None)[0]


def gated_states(x, gate, reset):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(x[:, t] + torch.where(reset[:, t], 0, gate[:, t] * states[-1]))
    return torch.stack(states, 1)


def gated_args(draw):
    reset = (torch.arange(400) == 330)[None, :, None]
    return draw.normal(1, 400, 256, mean=0.1), uniform(draw, 0.98, 1, 1, 400, 256), reset


def decaying_attention(decay, bonus, key, value):
    time = torch.arange(key.shape[1])
    age = (time[:, None] - time)[..., None]
    bias = torch.where(age == 0, bonus, (1 - age) * decay.exp()).masked_fill(age < 0, -torch.inf)
    return ((bias + key[:, None]).softmax(2) * value[:, None]).sum(2)


KERNELS = [
    kernel(
        "jax.gradient",
        in_jax(lambda y: jnp.gradient(y, 0.1, axis=1)),
        slopes,
        lambda draw: (audio(draw, 3, 1500),),
        mutants(
            jnp,
            "gradient",
            edge_halved=("lower_edge /= h", "lower_edge /= 2 * h"),
            one_sided=("sliced(None, -2)) * 0.5", "sliced(1, -1))"),
        ),
        WIDE_RANGE,
    ),
    kernel(
        "jax.trapezoid",
        in_jax(jnp.trapezoid),
        lambda y, x: (y[:, 1:] + y[:, :-1]) @ x.diff() / 2,
        uneven_samples,
        mutants(
            jnp,
            "trapezoid",
            rectangles=("y_arr[..., 1:] + y_arr[..., :-1]", "2 * y_arr[..., 1:]"),
            last_interval_skipped=("y_arr[..., :-1])).sum(-1)", "y_arr[..., :-1]))[..., :-1].sum(-1)"),
        ),
    ),
    kernel(
        "torch.correlation_cholesky",
        lambda x: CorrCholeskyTransform()(x),
        correlation_factor,
        lambda draw: (draw.normal(30, 66, std=0.4),),
        mutants(
            CorrCholeskyTransform,
            "_call",
            inclusive=("pad(z1m_cumprod_sqrt[..., :-1], [1, 0], value=1)", "z1m_cumprod_sqrt"),
            short_series=("(1 - z).sqrt()", "(1 - z / 2)"),
            eps_inside=("(1 - z).sqrt()", "(1 - z + 1e-6).sqrt()"),
        ),
    ),
    kernel(
        "transformers.rg_lru",
        gated_scan,
        gated_states,
        gated_args,
        mutants(
            RecurrentGemmaRglru,
            "_rnn_scan",
            reset_ignored=("recurrent_gate * ~reset", "recurrent_gate"),
            narrow_state=(
                "recurrent_states + hidden_states[:, t].type(acc_dtype)",
                "recurrent_states.to(hidden_states) + hidden_states[:, t]",
            ),
            stale_gate=("recurrent_gate[:, t]", "recurrent_gate[:, t - 1]"),
        ),
    ),
    kernel(
        "transformers.rwkv",
        lambda *args: modeling_rwkv.rwkv_linear_attention_cpu(*args)[0],
        decaying_attention,
        lambda draw: (uniform(draw, -5, 0, 32), draw.normal(32, std=0.5), *draw.normal(2, 2, 96, 32)),
        mutants(
            modeling_rwkv,
            "rwkv_linear_attention_cpu",
            bonus_dropped=("current_key + time_first - max_for_output", "current_key - max_for_output"),
            narrow_state=("max_state = max_for_state", "max_state = max_for_state.to(key.dtype).float()"),
            large_eps=("numerator / denominator", "numerator / (denominator + 1e-5)"),
        ),
    ),
]
