"""Views, torch_xla's own faults, and what it does outside the dispatcher."""

import contextlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla import _XLAC
from torch_xla.amp import syncfree
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.scan import scan

import compmode
from compmode.compat import lazy
from compmode.frontends import canaries
from tests import opaque
from tests.faults import kernel_bug

pytestmark = pytest.mark.xla


def randn(*shape):
    return torch.randn(shape).to("xla")


def culprits(run):
    return [culprit.op for culprit in run.culprits]


def unchecked(run):
    return [record.op for record in run.unchecked]


@pytest.mark.parametrize("name", opaque.VIEWS)
@pytest.mark.parametrize("options", [{}, {"steps": 5}, {"devices": "cpu"}])
def test_views_and_writes_through_them(name, options):
    with compmode.comparison_mode(**options) as run:
        result = opaque.through_views(name, "xla")
    assert torch.equal(result, opaque.through_views(name, "cpu"))
    assert run.ok == ("steps" not in options), run.summary()


def test_a_dropped_write_through_a_view_is_the_culprit():
    with (
        kernel_bug("XLA", "select_scatter", lambda _, base, *rest: base + 0),
        compmode.comparison_mode() as run,
    ):
        opaque.through_views("fill a row", "xla")
    assert culprits(run) == ["aten.select_scatter.default"]


def test_it_is_refused_if_its_tensors_lose_their_wrappers(monkeypatch):
    monkeypatch.setattr(lazy, "wrapping", lambda arguments: contextlib.nullcontext())
    monkeypatch.setattr(canaries, "trials", {"cpu": canaries.Trial()})
    with pytest.raises(compmode.CompmodeError, match="device 'xla'"), compmode.comparison_mode():
        randn(3)


def test_the_canaries_leave_its_random_state_alone(monkeypatch):
    monkeypatch.setattr(canaries, "trials", {"cpu": canaries.Trial()})
    draws = []
    for context in (contextlib.nullcontext(), compmode.comparison_mode()):
        torch_xla.manual_seed(1)
        with context:
            draws.append([torch.rand(4, device="xla").tolist() for _ in range(2)])
    assert "xla" in canaries.trials
    assert draws[0] == draws[1]


COPIES = {
    "clone": torch.clone,
    "copy_": lambda x: torch.zeros_like(x).copy_(x),
    "to": lambda x: x.to(copy=True),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("options", [{}, {"include": "aten.add"}])
def test_a_copy_and_its_source_outlive_a_later_write_to_either(copy, written, options):
    with compmode.comparison_mode(**options):
        source = torch.ones(2).to("xla") + 1
        pair = [source, COPIES[copy](source)]
    for _ in range(2):
        torch_xla.sync()
        pair[written].add_(1)
    torch_xla.sync(wait=True)
    assert (pair[written].tolist(), pair[1 - written].tolist()) == ([4, 4], [2, 2])


def running_variance(device):
    norm = torch.nn.BatchNorm1d(1, momentum=1.0).to(device)
    norm(torch.tensor([[0.0], [2.0]]).to(device))
    return norm.running_var.tolist()


def strided_write(device):
    x = torch.zeros(2, 3).to(device)
    x.as_strided((2, 2), (3, 1), 1).add_(1)
    return x.flatten().tolist()


@pytest.mark.parametrize(
    ("program", "op", "right", "wrong"),
    [
        (running_variance, "native_batch_norm", [2], [1]),
        (strided_write, "as_strided_scatter", [0, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 0]),
    ],
)
def test_its_real_faults(program, op, right, wrong):
    assert (program("cpu"), program("xla")) == (right, pytest.approx(wrong, abs=1e-4))
    with compmode.comparison_mode() as run:
        program("xla")
    assert culprits(run) == [f"aten.{op}.default"]


def losses():
    x, target = randn(6, 4).requires_grad_(), torch.tensor([0, 1, -100, 2, 3, 1]).to("xla")
    each = (F.cross_entropy(x, target, randn(4).abs(), reduction=how) for how in ("mean", "sum", "none"))
    total = sum(loss.sum() for loss in each) + F.cross_entropy(x.view(1, 4, 2, 3), target.view(1, 2, 3))
    total.backward()


@pytest.mark.parametrize("program", [torch.linalg.matrix_rank, lambda x: torch.linalg.matrix_norm(x, "nuc")])
def test_a_buffer_that_belies_its_shape_is_reported_and_does_no_harm(program):
    batch = randn(2, 4, 4)
    plain = program(batch).cpu()
    with compmode.comparison_mode() as run:
        watched = program(batch).cpu()
    assert [culprit.op for culprit in run.culprits if not culprit.downstream] == ["aten._linalg_svd.default"]
    torch.testing.assert_close(watched, plain)


def test_an_op_that_does_not_compile_raises_as_in_a_plain_run():
    with pytest.raises(RuntimeError, match="while lowering"), compmode.comparison_mode():
        torch.linalg.cond(randn(2, 4, 4)).cpu()


def test_its_total_weight_is_its_own():
    with compmode.comparison_mode() as run:
        losses()
    assert run.ok, run.summary()


@pytest.mark.parametrize("op", ["nll_loss_forward", "nll_loss_backward"])
def test_which_hides_no_wrong_loss_or_gradient(op):
    def spoil(result, *args):
        return result * 1.01 if torch.is_tensor(result) else (result[0] * 1.01, result[1])

    with kernel_bug("XLA", op, spoil), compmode.comparison_mode() as run:
        losses()
    assert culprits(run) == [f"aten.{op}.default"] * 3


def test_max_pooling():
    x = randn(1, 2, 6, 6).requires_grad_()
    with compmode.comparison_mode(require="xla.max_pool2d_*") as run:
        F.max_pool2d(x, 3, 2, 1).square().sum().backward()
    assert run.ok, run.summary()


def product(a, b):
    return torch.einsum("ij,jk->ik", a, b)


READS = {
    "an op": lambda y: y + 1,
    "an op with a CPU scalar": lambda y: torch.tensor(2.0) * y,
    "a list": lambda y: y.tolist(),
    "a copy": lambda y: torch.empty(3, 5).copy_(y),
    "a checkpoint": xm._maybe_convert_to_cpu,
}


@pytest.mark.parametrize("read", READS)
def test_einsum_is_unchecked_whatever_reads_it(read):
    a, b = randn(3, 4), randn(4, 5)
    with compmode.comparison_mode() as run:
        READS[read](product(a, b))
    assert len(run.unchecked) == 1
    assert "outside PyTorch's dispatcher" in run.unchecked[0].reason
    assert not run.ok


def test_einsum_can_be_wrapped_or_excluded():
    with compmode.comparison_mode() as run:
        product(randn(3, 4).requires_grad_(), randn(4, 5)).sum().backward()
    assert unchecked(run) == ["aten.einsum", "xla.einsum_backward"]
    with compmode.comparison_mode(require="*product") as run:
        compmode.operation(golden=torch.mm)(product)(randn(3, 4), randn(4, 5)) + 1
    assert run.ok, run.summary()
    with compmode.comparison_mode(exclude="*einsum*") as run:
        product(randn(3, 4), randn(4, 5)) + 1
    assert run.ok, run.summary()


def test_collectives_are_unchecked(monkeypatch):
    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")
    x = torch.ones(3).to("xla")
    with compmode.comparison_mode() as run:
        xm.all_reduce("sum", [x], scale=2.0)
        assert (x + 1).tolist() == [3, 3, 3]
    assert unchecked(run) == ["xla.all_reduce_inplace"]
    assert not run.mismatches


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_its_own_optimizers_are_unchecked(name):
    weight = randn(4).requires_grad_()
    optimizer = getattr(syncfree, name)([weight], lr=0.1)
    with compmode.comparison_mode() as run:
        for _ in range(2):
            weight.square().sum().backward()
            optimizer.step(found_inf=torch.tensor(0.0).to("xla"))
            torch_xla.sync()
    assert unchecked(run) == [f"xla.{name.lower()}_optimizer_step_"]
    assert not run.mismatches


def test_its_data_loader_is_no_unseen_work():
    with compmode.comparison_mode() as run:
        total = sum(MpDeviceLoader([torch.ones(3)] * 3, torch_xla.device()))
    assert total.tolist() == [3, 3, 3]
    assert run.ok, run.summary()


@pytest.mark.parametrize("full_graph", [False, True])
def test_its_compile_is_checked_op_by_op(full_graph):
    x = torch.zeros(3).to("xla")
    with compmode.comparison_mode() as run:
        y = torch_xla.compile(lambda x: x.exp() + 1, full_graph=full_graph)(x)
    assert (y.tolist(), run.ok, run.checked) == ([2, 2, 2], True, 2)
    with torch_xla.compile(full_graph=full_graph):
        with compmode.comparison_mode() as run:
            x.exp()
        assert _XLAC._get_allow_execution() != full_graph
    assert run.ok
    assert _XLAC._get_allow_execution()


def test_tracing_is_refused_and_the_fix_works():
    def totals(rows):
        return scan(lambda total, row: (total + row, total + row), torch.zeros_like(rows[0]), rows)[1]

    with compmode.comparison_mode(), pytest.raises(compmode.FastDispatchError, match="as scan"):
        totals(randn(4, 3))
    with compmode.comparison_mode(require="*totals") as run:
        compmode.operation(golden=lambda rows: rows.cumsum(0))(totals)(randn(4, 3)) + 1
    assert run.ok, run.summary()


def test_torch_compile_is_refused():
    with compmode.comparison_mode(), pytest.raises(compmode.FastDispatchError, match=r"torch\.compile"):
        torch.compile(lambda x: x.sin() + 1, backend="openxla")(randn(3))


@pytest.mark.parametrize("option", [{"repair": True}, {"fallback": "aten.tanh"}])
def test_a_faulty_op_can_be_spared(option):
    x = torch.randn(4, 6)
    with kernel_bug("XLA", "tanh", lambda y, _: y * 2), compmode.comparison_mode(**option) as run:
        y = x.to("xla").tanh()
        y[1] = 7
        y = y[1:, 2:].cpu()
    torch.testing.assert_close(y, x.tanh().index_fill(0, torch.tensor(1), 7)[1:, 2:])
    assert [mismatch.op for mismatch in run.mismatches] == ["aten.tanh.default"] * ("repair" in option)


def test_an_unmodified_script_gets_a_reproducer(python, tmp_path):
    result = python(
        "import torch, torch_xla\ntorch.nn.BatchNorm1d(3).to('xla')(torch.randn(4, 3).to('xla'))\n",
        COMPMODE="log",
        COMPMODE_REPORT="report",
    )
    assert "culprit: aten.native_batch_norm.default" in result.stderr
    (reproducer,) = (tmp_path / "report").rglob("test_*.py")
    result = python(f"import pytest\npytest.main([{str(reproducer)!r}])")
    assert "beyond rounding" in result.stdout


def test_the_demo_says_that_this_torch_is_too_old_for_the_simulator(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "compmode", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert (
        result.stderr
        == f"compmode: the simulator needs torch 2.10 or later, and this is {torch.__version__}\n"
    )
