"""liger-kernel's Triton kernels, forward and backward, against the modules and ops that they replace."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from liger_kernel.ops import (
    cross_entropy,
    fused_add_rms_norm,
    fused_linear_cross_entropy,
    geglu,
    group_norm,
    jsd,
    kl_div,
    layer_norm,
    relu_squared,
    rms_norm,
    rope,
    softmax,
    swiglu,
    tvd,
)
from liger_kernel.ops.backends._triton import jsd as jsd_launcher
from transformers.activations import ReLUSquaredActivation
from triton.runtime.interpreter import TensorHandle

from ...zoo.inputs import FLOAT16, FLOAT32, FLOATS
from .. import inputs
from ..case import Kernel
from ..inputs import EPS
from ..mutation import mutants
from .hugging_face import gemma_norm, llama_norm, llama_rotary

INTERPRETED = triton.knobs.runtime.interpret
# The interpreter's bfloat16 arithmetic is wrong.
DTYPES = FLOAT32 + FLOAT16 if INTERPRETED else FLOATS


def _tanh(x):
    return tl.tensor(TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)


def _rsqrt(x):
    return tl.rsqrt(x)


if INTERPRETED:
    # The interpreter has no libdevice.
    geglu.tanh = cross_entropy.tanh = _tanh
    rms_norm.rsqrt = layer_norm.rsqrt = group_norm.rsqrt = fused_add_rms_norm.rsqrt = _rsqrt


def kernel(name, *fields, dtypes=DTYPES, gradients=(0,)):
    return Kernel(f"liger.{name}", *fields, dtypes=dtypes, gradients=gradients)


def liger_cross_entropy(x, labels, smoothing=0.0, reduction="mean", cap=None):
    function = cross_entropy.LigerCrossEntropyFunction
    return function.apply(x, labels, None, -100, 0.0, smoothing, reduction, cap)[0]


def liger_group_norm(x, weight, bias):
    return group_norm.LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], 3, EPS)


def torch_group_norm(x, weight, bias):
    return F.group_norm(x, 3, weight, bias, EPS)


def liger_rope(q, k, cos, sin):
    return rope.LigerRopeFunction.apply(q, k, cos.tile(2), sin.tile(2))


def jensen_shannon(log_q, log_p):
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return sum(F.kl_div(log_m, x, reduction="batchmean", log_target=True) for x in (log_p, log_q)) / 2


def student_and_probabilities(draw):
    student, teacher = inputs.student_and_teacher(draw)
    return student, teacher.exp()


def head_args(draw):
    weight = draw.normal(inputs.VOCABULARY, 64, std=0.3)
    return draw.normal(16, 64), weight, inputs.labels(draw, 16)


GROUP_NORM_MUTANTS = mutants(
    group_norm,
    "_group_norm_forward_kernel",
    narrow_mean=("m = s / hidden_size", "m = (s / hidden_size).to(X_ptr.dtype.element_ty).to(tl.float32)"),
    mean_not_subtracted=("(squared_sum / hidden_size) - (m * m)", "squared_sum / hidden_size"),
    narrow_sum=(
        "squared_sum += tl.sum(X * X)",
        "squared_sum += tl.sum(X * X).to(tl.bfloat16).to(tl.float32)",
    ),
)

KERNELS = [
    kernel(
        "rms_norm_llama",
        "a",
        lambda x, w: rms_norm.LigerRMSNormFunction.apply(x, w, EPS, 0.0, "llama"),
        llama_norm,
        inputs.hidden_and_weight,
        mutants(rms_norm, "_rms_norm_forward_kernel", one_column_fewer=("0) / n_cols", "0) / (n_cols - 1)"))
        + mutants(
            rms_norm,
            "_rms_norm_backward_kernel",
            padded_width=("(1 / n_cols)", "(1 / BLOCK_SIZE)"),
            last_row_skipped=("range(row_start, row_end)", "range(row_start, min(row_end, n_rows - 1))"),
        ),
        gradients=(0, 1),
    ),
    kernel(
        "rms_norm_gemma",
        "a",
        lambda x, w: rms_norm.LigerRMSNormFunction.apply(x, w, EPS, 1.0, "gemma", False),
        gemma_norm,
        inputs.hidden_and_offset_weight,
        mutants(
            rms_norm,
            "_rms_norm_backward_kernel",
            narrow_accumulator=(
                "dW_row += dY_row * (X_row * rstd_row)\n",
                "dW_row = (dW_row + dY_row * (X_row * rstd_row)).to(X_dtype).to(tl.float32)\n",
            ),
        ),
        gradients=(0, 1),
    ),
    kernel(
        "layer_norm",
        "a",
        lambda x, w, b: layer_norm.LigerLayerNormFunction.apply(x, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
        inputs.features,
        mutants(
            layer_norm,
            "layer_norm_forward",
            narrow_mean=("Mean = torch.empty(n_rows, dtype=torch.float32", "Mean = X.new_empty(n_rows"),
        )
        + mutants(
            layer_norm,
            "_layer_norm_backward_kernel",
            term_dropped=("x_hat * c1 + c2", "x_hat * c1"),
            narrow_centring=("(x_f32 - mean_f32)", "(x - mean.to(x.dtype))"),
        ),
        gradients=(0, 1, 2),
    ),
    kernel(
        "swiglu",
        "a",
        swiglu.LigerFusedGateUpSiLUMulFunction.apply,
        lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
        lambda draw: (torch.cat(inputs.gate_and_up(draw), -1),),
        mutants(
            swiglu,
            "_swiglu_fused_gate_up_backward_kernel",
            term_dropped=("(silu_gate * (1 - sig) + sig)", "sig"),
        ),
    ),
    kernel(
        "cross_entropy",
        "a",
        liger_cross_entropy,
        F.cross_entropy,
        inputs.logits_and_labels,
        mutants(cross_entropy, "cross_entropy_forward", ignored_counted=("target_mask.sum().item()", "BT"))
        + mutants(
            cross_entropy,
            "liger_cross_entropy_kernel",
            short_constant=("tl.exp2((X_block - m_new) * LOG2_E)", "tl.exp2((X_block - m_new) * 1.44)"),
        ),
    ),
    kernel(
        "cross_entropy_smoothed_capped",
        "a",
        partial(liger_cross_entropy, smoothing=0.1, reduction="none", cap=30.0),
        lambda x, y: F.cross_entropy(30 * torch.tanh(x / 30), y, reduction="none", label_smoothing=0.1),
        inputs.logits_and_labels,
        mutants(
            cross_entropy,
            "liger_cross_entropy_kernel",
            cap_not_differentiated=("X_block * (1 - intermediate * intermediate)", "X_block"),
        ),
    ),
    kernel(
        "kl_div",
        "a",
        kl_div.LigerKLDivLossFunction.apply,
        partial(F.kl_div, reduction="batchmean"),
        student_and_probabilities,
        mutants(
            kl_div,
            "_kldiv_kernel_forward",
            sum_not_kept=("loss_sum += tl.sum(loss, axis=0)", "loss_sum *= tl.sum(loss, axis=0)"),
            large_eps=("tl.maximum(y_true, eps)", "tl.maximum(y_true, 1e-5)"),
        ),
    ),
    kernel(
        "rope",
        "a",
        liger_rope,
        llama_rotary,
        inputs.rotary,
        mutants(
            rope,
            "_triton_rope",
            backward_sign=("k_tile_2 * cos_row - k_tile_1", "k_tile_2 * cos_row + k_tile_1"),
            last_pair_masked=("cos_offsets < rd // 2", "cos_offsets < rd // 2 - 1"),
        ),
        gradients=(0, 1),
    ),
    kernel(
        "fused_add_rms_norm",
        "b",
        lambda x, r, w: fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(x, r, w, EPS),
        lambda x, r, w: (llama_norm(x + r, w), x + r),
        lambda draw: (draw.normal(2, 12, 384), *inputs.hidden_and_weight(draw)),
        mutants(
            fused_add_rms_norm,
            "_fused_add_rms_norm_forward_kernel",
            padded_width=("0) / n_cols", "0) / BLOCK_SIZE"),
            narrow_squares=(
                "tl.sum(S_row * S_row,",
                "tl.sum((S_row * S_row).to(tl.bfloat16).to(tl.float32),",
            ),
        ),
        gradients=(0, 1, 2),
    ),
    kernel(
        "group_norm",
        "b",
        liger_group_norm,
        torch_group_norm,
        inputs.images,
        GROUP_NORM_MUTANTS
        + mutants(group_norm, "_group_norm_backward_kernel", one_term_fewer=("c1 / N", "c1 / (N - 1)")),
        dtypes=tuple(dtype for dtype in DTYPES if dtype != torch.float16),
        gradients=(0, 1, 2),
    ),
    # Its float16 backward is not healthy: the weight's gradient passes through bfloat16.
    kernel(
        "group_norm_forward",
        "b",
        liger_group_norm,
        torch_group_norm,
        inputs.images,
        GROUP_NORM_MUTANTS,
        dtypes=FLOAT16,
        gradients=(),
    ),
    kernel(
        "geglu",
        "b",
        geglu.LigerGELUMulFunction.apply,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        inputs.gate_and_up,
        mutants(geglu, "_geglu_tanh_forward_kernel", short_constant=("0.7978845608028654", "0.8"))
        + mutants(
            geglu, "_geglu_tanh_backward_kernel", factor_dropped=("3 * 0.044715 * a_row", "0.044715 * a_row")
        ),
        gradients=(0, 1),
    ),
    kernel(
        "relu_squared",
        "b",
        relu_squared.LigerReLUSquaredFunction.apply,
        ReLUSquaredActivation().forward,
        inputs.activations,
        mutants(relu_squared, "_relu_squared_backward_kernel", not_gated=("2 * relu_x", "2 * x_row")),
    ),
    kernel(
        "softmax",
        "b",
        softmax.LigerSoftmaxFunction.apply,
        partial(torch.softmax, dim=-1),
        inputs.logits,
        mutants(
            softmax,
            "_softmax_single_block_forward_kernel",
            padding_read=('other=-float("inf")', "other=0.0"),
        ),
    ),
    kernel(
        "jsd",
        "b",
        lambda log_q, log_p: jsd.LigerJSDFunction.apply(log_q, log_p, None, 0.5, -100, "nvidia-triton"),
        jensen_shannon,
        inputs.student_and_teacher,
        mutants(
            jsd_launcher,
            "_jsd_kernel",
            one_row_more=("1.0 / n_non_ignore", "1.0 / (n_non_ignore + 1)"),
            narrow_mixture=(
                "log_M = max_val + tl.log(M_shifted)",
                "log_M = (max_val + tl.log(M_shifted)).to(tl.float16)",
            ),
        ),
    ),
    kernel(
        "total_variation",
        "b",
        tvd.LigerTVDLossFunction.apply,
        lambda p, q: F.l1_loss(p, q, reduction="sum") / 2 / len(p),
        lambda draw: tuple(x.exp() for x in inputs.student_and_teacher(draw)),
        mutants(tvd, "_tv_distance_kernel", no_absolute_value=("tl.abs(p - q)", "(p - q)")),
    ),
    kernel(
        "fused_linear_cross_entropy",
        "b",
        lambda *args: fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction.apply(*args)[0],
        lambda x, weight, labels: F.cross_entropy(F.linear(x, weight).float(), labels),
        head_args,
        mutants(
            fused_linear_cross_entropy,
            "fused_linear_cross_entropy_forward",
            ignored_counted=("target_mask.sum().item()", "BT"),
        ),
        gradients=(0, 1),
    ),
]
