"""Right, imprecise or wrong: by a call's dtypes, by `compute`, and by its device's profile."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import compmode
from benchmarks.corpus.special_cases import window
from benchmarks.corpus.traits import TRAITS, scaled_mm, uniform
from compmode import sim
from compmode.cli import main
from compmode.core import backend
from compmode.errors import ConfigError
from tests.faults import Replaced

aten = torch.ops.aten


def grade_of(run):
    assert run.checked
    assert not run.unchecked, run.summary()
    return "wrong" if run.culprits else "imprecise" if run.imprecise else "right"


def wrapped(kernel, golden, *args, **options):
    op = compmode.operation(kernel, golden=golden, name="kernel")
    with compmode.comparison_mode(diagnose=0, **options) as run:
        op(*args)
    return grade_of(run)


def replaced(op, kernel, *args, options=None, **kwargs):
    with Replaced(op, kernel), compmode.comparison_mode(devices="cpu", diagnose=0, **options or {}) as run:
        op(*args, **kwargs)
    return grade_of(run)


def on_sim(work, arithmetic, **options):
    with sim.profile(arithmetic), compmode.comparison_mode(diagnose=0, **options) as run:
        work()
    return run


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def norm_with_mean_in(dtype):
    def kernel(x):
        centred = x.float() - x.float().mean(-1, keepdim=True).to(dtype)
        return (centred * centred.square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype)

    return kernel


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_step_is_listed_and_fails_under_compute(dtype):
    x = (torch.randn(32, 256) + 10).to(dtype)
    careful, narrow = norm_with_mean_in(torch.float32), norm_with_mean_in(dtype)
    assert wrapped(careful, layer_norm, x) == wrapped(careful, layer_norm, x, compute="float32") == "right"
    assert wrapped(narrow, layer_norm, x) == "imprecise"
    assert wrapped(narrow, layer_norm, x, compute="float32") == "wrong"
    assert wrapped(narrow, layer_norm, x, compute={"other": "float32", "kernel": dtype}) == "right"


@pytest.mark.parametrize(("compute", "grade"), [(None, "imprecise"), ("float32", "wrong")])
def test_compute_as_an_argument_of_the_op_holds_for_its_backward(compute, grade):
    @compmode.operation(golden=layer_norm, compute=compute)
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return norm_with_mean_in(torch.float32)(x)

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                return torch.autograd.grad(norm_with_mean_in(x.dtype)(x), x, grad)

    x = (torch.randn(32, 256) + 100).half().requires_grad_()
    with compmode.comparison_mode(diagnose=0) as run:
        Norm.apply(x).backward(torch.randn_like(x) + x.detach() - 100)
    assert grade_of(run) == grade
    assert all(found.op.endswith(".backward") for found in (*run.culprits, *run.imprecise))


def test_a_failure_under_compute_is_named_reproduced_and_shrunk(tmp_path, monkeypatch):
    (tmp_path / "narrow_kernel.py").write_text(
        "import compmode, torch.nn.functional as F\n"
        "@compmode.operation(golden=lambda x: F.layer_norm(x, x.shape[-1:]))\n"
        "def norm(x):\n"
        "    centred = x.float() - x.mean(-1, keepdim=True)\n"
        "    return (centred * centred.square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import narrow_kernel

    with compmode.comparison_mode(compute="float32", report=tmp_path / "report") as run:
        narrow_kernel.norm((torch.randn(32, 256) + 10).half())
    [culprit] = run.culprits
    assert "compute" in culprit.causes
    assert "rounds to float16" in culprit.diagnosis
    command = [sys.executable, "-m", "pytest", "-q", culprit.reproducer]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    assert main(["shrink", culprit.reproducer]) == 0


def test_an_output_wider_than_the_inputs_is_judged_as_that_wide():
    x = torch.randn(32, 512, dtype=torch.float16)
    softmax = aten._softmax.default
    assert replaced(softmax, lambda x, dim, _: x.float().softmax(dim), x, -1, True) == "right"
    assert replaced(softmax, lambda x, dim, _: x.softmax(dim).float(), x, -1, True) == "wrong"

    def product(a, b):
        return a.to(torch.promote_types(a.dtype, torch.float32)) @ b.to(
            torch.promote_types(a.dtype, torch.float32)
        )

    assert wrapped(product, product, x, x.T) == "right"
    assert wrapped(lambda a, b: product(a, b).half().float(), product, x, x.T) != "right"
    assert wrapped(lambda a, b: product(a, b).half().float(), product, x, x.T, compute="float32") == "wrong"


@pytest.mark.parametrize(("profile", "grade"), [("cpu", "right"), ("mps", "wrong"), ("xla", "wrong")])
def test_the_matmul_flag_loosens_only_devices_that_read_it(profile, grade):
    a, b = torch.randn(32, 256), torch.randn(256, 32)

    def narrow(a, b):
        return (a.bfloat16().double() @ b.bfloat16().double()).float()

    torch.set_float32_matmul_precision("medium")
    try:
        assert replaced(aten.mm.default, narrow, a, b, options={"profile": profile}) == grade
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("reason", TRAITS)
def test_a_trait_explains_a_call_only_under_its_profile(reason):
    profile, prepare = TRAITS[reason]
    run = on_sim(prepare(), profile, profile=profile)
    assert run.ok, run.summary()
    assert [reason in found.reason for found in run.imprecise] == [True], run.summary()
    assert grade_of(on_sim(prepare(), profile, profile="mps")) == "wrong"


def test_a_trait_that_loses_much_is_a_culprit_and_is_named():
    [culprit] = on_sim(scaled_mm(4096, fast=True), "cuda", profile="cuda").culprits
    assert culprit.causes == ("trait",)
    assert "14 bits" in culprit.diagnosis


def test_division_by_the_reciprocal():
    x = (torch.arange(1000, 2000) * 41.0).to("sim")
    run = on_sim(lambda: x.div(41, rounding_mode="trunc"), "cuda", profile="cuda")
    assert run.ok
    assert "reciprocal" in run.imprecise[0].reason


@pytest.mark.parametrize("channels", [1, 4, 16, 64])
def test_winograd_is_no_alarm(monkeypatch, channels):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x, w = torch.randn(2, channels, 48, 48).relu().to("sim"), torch.randn(16, channels, 3, 3).to("sim")
    assert on_sim(lambda: F.conv2d(x, w), "cuda", profile="cuda").ok


@pytest.mark.parametrize(("profile", "ok"), [("xla", True), ("cuda", False)])
def test_outputs_that_a_backend_defines_for_itself(profile, ok):
    forward, backward = aten.nll_loss_forward.default, aten.nll_loss_backward.default
    logits, target = torch.randn(8, 5, requires_grad=True), torch.tensor([0, 1, 2, 3, 4, -100, 1, 1])

    def step(scale):
        with (
            Replaced(forward, lambda *args: (forward(*args)[0], torch.ones(()))),
            Replaced(backward, lambda *args: backward(*args[:-1], torch.tensor(7.0)) * scale),
            compmode.comparison_mode(devices="cpu", profile=profile, diagnose=0) as run,
        ):
            F.cross_entropy(logits, target).backward()
        return run

    assert step(1.0).ok == ok
    assert not step(1.0).imprecise
    assert "aten.nll_loss_backward.default" in {culprit.op for culprit in step(1.01).culprits}


def test_a_plug_ins_traits(monkeypatch):
    traits = [{"kind": "accumulator", "ops": "cumsum", "source": "scan.cpp"}]
    monkeypatch.setattr(sys.modules[__name__], "BACKEND", compmode.Backend(profile={"traits": traits}), False)
    monkeypatch.setitem(sys.modules, "graded", sys.modules[__name__])
    monkeypatch.setattr(backend, "_entry_points", lambda path: {"vendor": "graded:BACKEND"})
    monkeypatch.setattr(backend, "loaded", dict(backend.loaded))
    assert grade_of(on_sim(lambda: uniform(128, 32).cumsum(0), "cuda", profile="vendor")) == "imprecise"


@pytest.mark.parametrize(
    ("trait", "message"),
    [
        ({"kind": "atomic", "ops": "put", "source": "x"}, "atomics"),
        ({"kind": "atomics", "ops": "put"}, "a source"),
        ({"kind": "atomics", "ops": "put", "source": "x", "terms": -1}, "whole number"),
    ],
)
def test_a_bad_trait_is_refused(trait, message):
    with pytest.raises(ConfigError, match=message):
        compmode.Backend(profile={"traits": [trait]})


@pytest.mark.parametrize("options", [{"profile": "cdua"}, {"compute": "flaot32"}])
def test_a_misspelt_option_names_the_right_word(options):
    with pytest.raises(ConfigError, match=r"cuda|float32"), compmode.comparison_mode(**options):
        pass


@pytest.mark.parametrize(("precision", "ok"), [("tf32", True), ("bfloat16", False)])
def test_compute_tf32_allows_just_that_for_products(precision, ok):
    a, b = torch.randn(2, 64, 64, device="sim")
    with sim.precision(precision), compmode.comparison_mode(compute="tf32") as run:
        a @ b
    assert run.ok == ok


@pytest.mark.parametrize("activation", [F.silu, F.mish, F.glu])
def test_saturated_gates_are_right_and_a_wrong_scale_in_them_is_not(activation):
    x = (torch.randn(400, 512) * torch.logspace(-6, 3, 400)[:, None]).to("sim").requires_grad_()
    with compmode.comparison_mode(levels="local") as run:
        (y := activation(x)).backward(torch.randn_like(y))
    assert run.ok, run.summary()
    with sim.fault("scale", "*_backward", factor=1.001), compmode.comparison_mode(diagnose=0) as run:
        activation(x).backward(torch.randn_like(y))
    assert "backward" in run.culprits[0].op


@pytest.mark.parametrize(
    ("exp", "reason"),
    [
        (lambda x: x.float().exp() * (1 + 1e-4), "it approximates a function, or rounds to bfloat16"),
        (torch.exp, "it rounds to bfloat16"),
    ],
)
def test_an_error_far_below_a_rounding_is_not_said_to_be_one(exp, reason):
    op = compmode.operation(lambda x: exp(x).float() + 1, golden=lambda x: x.float().exp() + 1)
    with compmode.comparison_mode() as run:
        op(torch.randn(64, 64).bfloat16())
    assert run.imprecise[0].reason.startswith(reason)


@pytest.mark.parametrize(("rows", "op"), [(64, "add"), (64, "_log_softmax"), (1024, "addmm")])
def test_one_wrong_score_among_masks_is_found(rows, op):
    query, key = torch.randn(2, rows, 256).to("sim")
    mask = window(torch.float32, -1e9).repeat(rows // 64, rows // 64).to("sim")
    work = {
        "add": lambda: query[:, :64] + mask,
        "_log_softmax": lambda: mask.log_softmax(-1),
        "addmm": lambda: torch.addmm(mask, query, key.T),
    }[op]
    one = torch.zeros(rows, rows).index_put((torch.tensor(40), torch.tensor(35)), torch.tensor(0.5)).to("sim")
    overload = aten.add.Tensor if op == "add" else getattr(aten, op).default
    spoilt = Replaced(overload, lambda *args, **kwargs: overload(*args, **kwargs) + one)
    with spoilt, compmode.comparison_mode(levels="local", diagnose=0) as run:
        work()
    assert [culprit.stats.worst_index for culprit in run.culprits] == [(40, 35)]


def test_positions_rounded_as_the_golden_casts_them_are_imprecise():
    def rotated(x, positions):
        return (x * positions[:, None].to(x.dtype).float().cos()).to(x.dtype)

    args = torch.randn(64, 32).bfloat16(), torch.arange(4000, 4064)
    assert wrapped(rotated, rotated, *args) == "imprecise"
    assert wrapped(rotated, rotated, *args, compute="float32") == "wrong"
    assert wrapped(lambda x, at: rotated(x.float(), at).bfloat16(), rotated, *args) == "right"


def test_a_golden_that_asks_for_its_dtype_is_no_less_right_for_a_cast():
    def filled(x):
        return (x * 3).masked_fill(x == 0.1, 7).to(x.dtype)

    x = torch.randn(64, 32).index_fill(0, torch.tensor(3), 0.1).bfloat16()
    assert wrapped(filled, filled, x, compute="float32") == "right"
