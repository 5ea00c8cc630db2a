"""transformers' scans against their recurrent forms, and its own layers against torch's ops."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers import activations
from transformers.loss import loss_utils
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama4 import modeling_llama4 as llama4
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.mask2former import modeling_mask2former as mask2former
from transformers.models.qwen3_next import modeling_qwen3_next as qwen
from transformers.models.t5 import modeling_t5 as t5

from .. import inputs
from ..case import Kernel
from ..inputs import EPS
from ..mutation import innermost, mutants

CHUNK = 32
STEPS = 72


def kernel(name, *fields):
    return Kernel(f"transformers.{name}", *fields)


def norm(layer):
    module = layer(1, eps=EPS)
    return lambda x, weight: torch.func.functional_call(module, {"weight": weight}, x)


llama_norm, gemma_norm = norm(llama.LlamaRMSNorm), norm(gemma.GemmaRMSNorm)


def torch_rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPS)


def llama_rotary(q, k, cos, sin):
    return innermost(llama.apply_rotary_pos_emb)(q, k, cos.tile(2), sin.tile(2))


def gptj_rotary(q, k, cos, sin):
    return tuple(gptj.apply_rotary_pos_emb(x.transpose(1, 2), sin, cos) for x in (q, k))


def complex_rotary(q, k, cos, sin):
    return llama4.apply_rotary_emb(
        q.transpose(1, 2), k.transpose(1, 2), torch.complex(cos.float(), sin.float())
    )


def eager_attention(model, q, k, v):
    module = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], training=False)
    mask = q.new_full((q.shape[2], k.shape[2]), torch.finfo(q.dtype).min).triu(1)[None, None]
    return model.eager_attention_forward(module, q, k, v, mask, scaling=q.shape[-1] ** -0.5)[0]


def torch_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def delta_rule(function, *args, **options):
    # The wrapper would take another library's kernel, if that is installed.
    return innermost(function)(*args, output_final_state=True, use_qk_l2norm_in_kernel=True, **options)


def delta_rule_args(draw):
    q, k, v = (draw.normal(1, STEPS, 2, 16) for _ in range(3))
    # One head remembers, and one forgets quickly.
    decay = -torch.tensor([0.1, 4.0]) * F.softplus(draw.normal(1, STEPS, 2).float())
    return q, k, v, decay, draw.normal(1, STEPS, 2).sigmoid()


def chunked_mamba(x, dt, a, b, c, d):
    return innermost(mamba2.mamba2_chunk_scan)(x, dt, a, b, c, CHUNK, D=d)


def recurrent_mamba(x, dt, a, b, c, d):
    step = innermost(mamba2.mamba2_selective_state_update)
    state = a.new_zeros(1, *x.shape[2:], b.shape[-1])
    a, d, dt = a[:, None, None], d[:, None], dt[..., None]
    return torch.stack([step(state, x[:, t], dt[:, t], a, b[:, t], c[:, t], d) for t in range(STEPS)], 1)


def mamba_args(draw):
    x, dt = draw.normal(1, STEPS, 2, 16), F.softplus(draw.normal(1, STEPS, 2, mean=-3))
    b, c = draw.normal(1, STEPS, 1, 16), draw.normal(1, STEPS, 1, 16)
    return x, dt, -torch.tensor([1.0, 8.0]), b, c, draw.normal(2, mean=1, std=0.1)


def pairwise_entropy(logits, masks):
    logits, masks = torch.broadcast_tensors(logits[:, None], masks[None])
    return F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(-1)


tanh_gelu = partial(F.gelu, approximate="tanh")

KERNELS = [
    kernel(
        "gated_delta_rule",
        "a",
        partial(delta_rule, qwen.torch_chunk_gated_delta_rule, chunk_size=CHUNK),
        partial(delta_rule, qwen.torch_recurrent_gated_delta_rule),
        delta_rule_args,
        mutants(
            qwen,
            "torch_chunk_gated_delta_rule",
            mask_off_by_one=(".triu(1)", ".triu(2)"),
            narrow_decay=("decay.cumsum(dim=3)", "decay.cumsum(dim=3).to(initial_dtype).float()"),
        ),
    ),
    kernel(
        "llama_rms_norm",
        "a",
        llama_norm,
        torch_rms_norm,
        inputs.hidden_and_weight,
        mutants(
            llama.LlamaRMSNorm,
            "forward",
            no_upcast=("hidden_states.to(torch.float32)", "hidden_states"),
            centred=("hidden_states.pow(2).mean(-1,", "hidden_states.var(-1, correction=0,"),
        ),
    ),
    kernel(
        "cohere_layer_norm",
        "a",
        norm(cohere.CohereLayerNorm),
        lambda x, weight: F.layer_norm(x, weight.shape, weight, eps=EPS),
        lambda draw: inputs.features(draw)[:2],
        mutants(
            cohere.CohereLayerNorm,
            "forward",
            no_upcast=("hidden_states.to(torch.float32)", "hidden_states"),
            narrow_mean=(
                "hidden_states.mean(-1, keepdim=True)",
                "hidden_states.mean(-1, True).to(input_dtype)",
            ),
            unbiased=("(hidden_states - mean).pow(2).mean(", "hidden_states.var("),
        ),
    ),
    kernel(
        "llama_attention",
        "a",
        partial(eager_attention, llama),
        torch_attention,
        partial(inputs.query_key_value, key_heads=2),
        mutants(
            llama,
            "eager_attention_forward",
            mask_off_by_one=("attn_weights + attention_mask", "attn_weights + attention_mask.triu(2)"),
            narrow_accumulator=(
                "torch.matmul(attn_weights, value_states)",
                "sum((attn_weights[..., None] * value_states[:, :, None]).unbind(-2))",
            ),
            short_scale=("* scaling", "* round(scaling, 2)"),
        ),
    ),
    kernel(
        "llama_rotary",
        "a",
        llama_rotary,
        innermost(gpt_oss.apply_rotary_pos_emb),
        inputs.rotary,
        mutants(llama, "rotate_half", sign=("(-x2, x1)", "(x2, -x1)")),
    ),
    kernel(
        "new_gelu",
        "a",
        activations.NewGELUActivation().forward,
        tanh_gelu,
        inputs.activations,
        mutants(activations.NewGELUActivation, "forward", digit_dropped=("0.044715", "0.04715")),
    ),
    kernel(
        "mish",
        "a",
        activations.MishActivation()._mish_python,
        F.mish,
        inputs.activations,
        mutants(
            activations.MishActivation,
            "_mish_python",
            low_threshold=("softplus(input)", "softplus(input, 1, 2)"),
        ),
    ),
    kernel(
        "causal_lm_loss",
        "a",
        lambda x, labels: loss_utils.ForCausalLMLoss(x, labels, inputs.VOCABULARY),
        lambda x, labels: F.cross_entropy(x[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
        lambda draw: (draw.normal(2, 12, inputs.VOCABULARY, std=3), inputs.labels(draw, 2, 12)),
        mutants(
            loss_utils,
            "ForCausalLMLoss",
            no_upcast=("logits.float()", "logits"),
            not_shifted=("labels[..., 1:]", "labels[..., :-1]"),
        ),
    ),
    kernel(
        "mamba2_scan",
        "b",
        chunked_mamba,
        recurrent_mamba,
        mamba_args,
        mutants(mamba2, "segment_sum", mask_off_by_one=("diagonal=-1", "diagonal=0"))
        + mutants(
            mamba2,
            "mamba2_chunk_scan",
            narrow_decay=("torch.cumsum(A, dim=-1)", "torch.cumsum(A, dim=-1).to(dt.dtype).float()"),
        ),
    ),
    kernel(
        "gemma_rms_norm",
        "b",
        gemma_norm,
        lambda x, weight: torch_rms_norm(x, 1 + weight),
        inputs.hidden_and_offset_weight,
        mutants(gemma.GemmaRMSNorm, "forward", no_upcast=("self._norm(x.float())", "self._norm(x)"))
        + mutants(gemma.GemmaRMSNorm, "_norm", last_column_skipped=("x.pow(2)", "x[..., :-1].pow(2)")),
    ),
    kernel(
        "t5_layer_norm",
        "b",
        norm(t5.T5LayerNorm),
        torch_rms_norm,
        inputs.hidden_and_weight,
        mutants(
            t5.T5LayerNorm,
            "forward",
            narrow_accumulator=(
                "hidden_states.to(torch.float32).pow(2).mean(-1, keepdim=True)",
                "sum((hidden_states / len(self.weight) ** 0.5).pow(2).split(1, -1)).float()",
            ),
            large_eps=("variance + self.variance_epsilon", "variance + self.variance_epsilon**0.5"),
            narrow_sum=(
                ".pow(2).mean(-1, keepdim=True)",
                ".pow(2).half().sum(-1, True).float() / len(self.weight)",
            ),
        ),
    ),
    kernel(
        "gpt2_attention",
        "b",
        partial(eager_attention, gpt2),
        torch_attention,
        inputs.query_key_value,
        mutants(
            gpt2,
            "eager_attention_forward",
            weak_mask=("attn_weights + attention_mask", "attn_weights + attention_mask.clamp(min=-10)"),
            narrow_weights=("attn_weights.type(value.dtype)", "attn_weights.bfloat16().type(value.dtype)"),
        ),
    ),
    kernel(
        "gptj_rotary",
        "b",
        gptj_rotary,
        complex_rotary,
        inputs.rotary,
        mutants(gptj, "rotate_every_two", pair_not_swapped=("(-x2, x1)", "(-x1, x2)")),
    ),
    kernel(
        "fast_gelu",
        "b",
        activations.FastGELUActivation().forward,
        tanh_gelu,
        inputs.activations,
        mutants(activations.FastGELUActivation, "forward", factor_dropped=("* input * input", "* input")),
    ),
    kernel(
        "python_gelu",
        "b",
        activations.GELUActivation()._gelu_python,
        F.gelu,
        inputs.activations,
        mutants(activations.GELUActivation, "_gelu_python", short_constant=("math.sqrt(2.0)", "1.4")),
    ),
    kernel(
        "pairwise_mask_loss",
        "b",
        mask2former.pair_wise_sigmoid_cross_entropy_loss,
        pairwise_entropy,
        lambda draw: (draw.normal(10, 400, std=3), draw.chance(0.3, 6, 400).to(draw.dtype)),
        mutants(
            mask2former,
            "pair_wise_sigmoid_cross_entropy_loss",
            one_pixel_fewer=("inputs.shape[1]", "inputs.shape[1] - 1"),
            narrow_accumulator=(
                "torch.matmul(cross_entropy_loss_neg / height_and_width, (1 - labels).T)",
                "sum((cross_entropy_loss_neg[:, None] / height_and_width * (1 - labels)).unbind(-1))",
            ),
            term_dropped=("loss_pos + loss_neg", "loss_neg"),
        ),
    ),
]
