"""Each kind of fault, planted in the simulator, is caught at the op that has it and nowhere else."""

import pytest
import torch
import torch.nn.functional as F

import compmode
from compmode import sim


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="sim")


def attend(**options):
    return F.scaled_dot_product_attention(*randn(3, 1, 2, 9, 8), **options)


def matmul():
    return randn(40, 50) @ randn(50, 70)


def convolve():
    return F.conv2d(randn(2, 3, 8, 8), randn(4, 3, 3, 3), randn(4), padding=1)


CASES = {
    "argument_ignored": ("native_layer_norm", lambda: F.layer_norm(randn(4, 16), (16,))),
    "bias_ignored": ("convolution", convolve),
    "biased_variance": ("var", lambda: randn(4, 500).var(1)),
    "fast_gelu": ("gelu", lambda: F.gelu(randn(4000, dtype=torch.bfloat16))),
    "fill_skipped": ("normal_", lambda: torch.zeros(50, device="sim").normal_()),
    "first_batch_only": ("bmm", lambda: randn(3, 4, 4) @ randn(3, 4, 4)),
    "floor_truncated": ("floor_divide", lambda: randn(50) // 0.3),
    "halves_away": ("round", lambda: (torch.arange(8, device="sim") + 0.5).round()),
    "impossible_class": ("multinomial", lambda: torch.tensor([0.5, 0, 0.5], device="sim").multinomial(1)),
    "index_overflow": ("embedding", lambda: F.embedding(torch.tensor([299], device="sim"), randn(300, 4))),
    "input_overwritten": ("mm", matmul),
    "int_narrowed": ("add", lambda: torch.tensor([2**60], device="sim") + 1),
    "layout_swapped": ("convolution", convolve),
    "mask_off_by_one": ("_scaled_dot_product_fused_attention_overrideable", lambda: attend(is_causal=True)),
    "masked_row_nan": (
        "_scaled_dot_product_fused_attention_overrideable",
        lambda: attend(attn_mask=torch.ones(9, 9, device="sim").tril(-1).bool()),
    ),
    "nan": ("mm", matmul),
    "nan_swallowed": ("clamp", lambda: randn(9).log().clamp(0, 1)),
    "narrow_accumulator": (
        "mm",
        lambda: randn(8, 1024, dtype=torch.bfloat16) @ randn(1024, 8, dtype=torch.bfloat16),
    ),
    "norm_overflow": ("native_layer_norm", lambda: F.layer_norm(randn(4, 16, dtype=torch.half) * 400, (16,))),
    "offset": ("mm", matmul),
    "offset_ignored": ("exp", lambda: randn(9)[2:].exp()),
    "one_sided_padding": ("convolution", convolve),
    "padding_read": ("sum", lambda: randn(4, 50).sum(1)),
    "race": ("mm", matmul),
    "same_draw": ("rand", lambda: [torch.rand(50, device="sim") for _ in range(2)]),
    "scale": ("mm", matmul),
    "softmax_overflow": ("_softmax", lambda: (randn(4, 9) * 100).softmax(1)),
    "stale_scalar": ("clamp", lambda: [randn(9).clamp(min=bound) for bound in (0.0, 1e-7)]),
    "strides_ignored": ("mm", lambda: randn(8, 8).t() @ randn(8, 8)),
    "tail_tile": ("mm", matmul),
    "term_dropped": ("mm", matmul),
    "tf32": ("mm", matmul),
    "unstable_ties": ("argmax", lambda: torch.ones(9, device="sim").argmax()),
    "write_dropped": ("add_", lambda: (randn(8, 8).abs() + 1)[:, ::2].add_(5e-7)),
    "wrong_dtype": ("add", lambda: randn(9) + randn(9, dtype=torch.half)),
    "wrong_gradient": ("tanh_backward", lambda: randn(9).requires_grad_().tanh().sum().backward()),
    "wrong_shape": ("mm", matmul),
}


def test_every_fault_has_a_case():
    assert sim.FAULTS.keys() - CASES.keys() == {"stray_write"}  # it is found at the op that reads the victim


@pytest.mark.parametrize("fault", CASES)
def test_fault_is_the_only_culprit(fault):
    op, work = CASES[fault]
    with compmode.comparison_mode() as healthy:
        work()
    assert healthy.ok, healthy.mismatches
    with compmode.comparison_mode() as run, sim.fault(fault, op):
        work()
    assert [culprit.op.split(".")[1] for culprit in run.culprits] == [op]


@pytest.mark.parametrize(
    "format", ["tf32", "float16", "bfloat16", "bfloat8_b", "bfloat4_b", "mxfp8", "mxfp4"]
)
def test_narrow_formats_pass_once_declared_and_still_show_faults(format):
    def culprits(*faults, **options):
        with compmode.comparison_mode(**options) as run, sim.precision(format):
            a, b = randn(64, 96) * randn(64, 1).exp(), randn(96, 48)
            a @ b, convolve()
            for fault in faults:
                with sim.fault(fault):
                    a @ b
        return len(run.culprits)

    assert culprits() == 2
    assert culprits(precision={"aten.mm": format, "aten.convolution": format}) == 0
    assert culprits("wrong_shape", "nan", precision=format) == 2
    with (
        compmode.comparison_mode(precision=format) as run,
        sim.precision(format),
        sim.fault("scale", factor=0.4),
    ):
        matmul()
    assert len(run.culprits) == 1
