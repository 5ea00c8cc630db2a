"""Only what is known to be pure runs twice, and a golden sees objects as they were before the call."""

import functools
import itertools
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import compmode
from compmode import sim
from compmode.checks import purity
from tests.stress.harness import like_a_plain_run, reasons

NAMES = (f"op{number}" for number in itertools.count())
LOG = []
FACTORS = (1.0, math.pi)
calls = 0


@pytest.fixture
def define():
    """Makes an op of one tensor, with these kernels by dispatch key."""
    with torch.library._scoped_library("once", "FRAGMENT") as library:

        def define(**kernels):
            library.define(f"{(name := next(NAMES))}(Tensor x) -> Tensor")
            for key, kernel in kernels.items():
                library.impl(name, kernel, key)
            return getattr(torch.ops.once, name)

        yield define


def test_a_mapped_file_is_left_as_it_is(tmp_path):
    file, data = tmp_path / "features.bin", torch.arange(1000.0).numpy().tobytes()
    file.write_bytes(data)
    with compmode.comparison_mode(devices="cpu") as run:
        torch.from_file(str(file), shared=True, size=1000, dtype=torch.float32).sum()
    assert file.read_bytes() == data
    assert not run.mismatches
    assert [gap.op for gap in run.unchecked] == ["aten.from_file.default"]


@pytest.mark.parametrize(
    ("op", "is_allowed"),
    [
        ("gelu.default", True),
        ("index.Tensor", True),
        ("from_file.default", False),
        ("set.source_Storage", False),
    ],
)
def test_the_aten_ops_that_may_be_repeated(op, is_allowed):
    family, overload = op.split(".")
    assert purity.takes_only_values(getattr(getattr(torch.ops.aten, family), overload)) == is_allowed


@pytest.mark.parametrize("devices", [None, ("cpu", "sim")])
@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_one_body_runs_once_and_the_ops_inside_are_checked(devices, device, grad_mode):
    seen = []

    @torch.library.custom_op(f"one_body::{next(NAMES)}", mutates_args=(), device_types=devices)
    def warm_up(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.dtype)
        return torch.nn.functional.linear(x, x) * len(seen)

    x = torch.ones(1, 1).to(device)
    with grad_mode(), compmode.comparison_mode(devices=device) as run:
        assert [warm_up(x).item() for _ in range(3)] == [1, 2, 3]
    assert seen == [torch.float32] * 3
    assert run.ok, run.summary()


@pytest.mark.parametrize("given_on", ["cpu", "sim"])
def test_a_fault_inside_one_body_is_named(define, given_on):
    op = define(CompositeExplicitAutograd=lambda x: x.to("sim") @ x.to("sim"))
    with sim.fault("scale", "mm"), compmode.comparison_mode() as run:
        op(torch.randn(4, 4).to(given_on))
    assert [culprit.op for culprit in run.culprits] == ["aten.mm.default"]


def test_one_body_may_return_a_view_of_another_dtype(define):
    op = define(CompositeExplicitAutograd=lambda x: torch.view_as_real(torch.view_as_complex(x) * 1j))
    with compmode.comparison_mode() as run:
        op(torch.randn(4, 2).to("sim"))
    assert run.ok, run.summary()


def test_one_body_that_leaves_torch_is_unchecked_until_it_has_a_golden(define):
    op = define(CPU=lambda x: torch.from_numpy(np.sin(x.numpy())))
    with compmode.comparison_mode(devices="cpu") as run:
        op(torch.ones(3))
        assert "not its own golden" in reasons(run)
        compmode.register_golden(op)(torch.cos)
        op(torch.ones(3))
    assert run.culprit_count == 1


def counting(x):
    global calls
    calls += 1
    return x * 2


def logging(x):
    LOG.append(x.dtype)
    return x * 2


def printing(x):
    print("called")
    return x * 2


def saving(x):
    torch.save(x, "saved.pt")
    return x * 2


def by_a_helper(x):
    return x * 2 if x.numel() else logging(x)


def setting(x):
    torch.set_num_threads(1)
    return x * 2


def dumping(x):
    x.numpy().dump("dumped")
    return x * 2


def with_a_list(log, x):
    log.append(1)
    return x * 2


class Stateful:
    def __call__(self, x):
        LOG.append(self)
        return x * 2


def closing_over_a_list(log):
    return lambda x: log.append(1) or x * 2


@pytest.mark.parametrize(
    "kernel",
    [
        *(counting, logging, printing, saving, setting, dumping, by_a_helper),
        *(Stateful(), closing_over_a_list(LOG), functools.partial(with_a_list, LOG)),
    ],
)
def test_a_cpu_kernel_that_may_have_side_effects_is_not_run(kernel, define, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    op = define(CPU=kernel, PrivateUse1=lambda x: x + x)
    run = like_a_plain_run(lambda: op(torch.ones(2).to("sim")))
    assert (calls, LOG, capsys.readouterr().out, list(tmp_path.iterdir())) == (0, [], "", [])
    assert "not known to be pure" in reasons(run)


def scaled(x, factor=FACTORS[1]):
    return x * factor


def pure(x):
    if not isinstance(x, torch.Tensor):
        raise TypeError
    return sum(scaled(torch.nn.functional.relu(x), each) for each in FACTORS) + float(np.sqrt(4))


@pytest.mark.parametrize("error", [1, 1.01])
def test_a_pure_cpu_kernel_is_the_golden_of_the_devices(define, error):
    op = define(CPU=pure, PrivateUse1=lambda x: pure(x) * error)
    with compmode.comparison_mode() as run:
        for _ in range(3):
            op(torch.randn(64).to("sim"))
    assert (run.unchecked, run.culprit_count) == ([], 3 * (error != 1))


class Positions:
    def __init__(self, where):
        self.state = types.SimpleNamespace(cursor=0)
        self.cursor, self.history, self.counts, self.where = 0, [], {"calls": 0}, where

    def read(self):
        return self.cursor + self.state.cursor + len(self.history) + self.counts["calls"]

    def advance(self):
        {
            "attribute": lambda: setattr(self, "cursor", self.cursor + 1),
            "inner object": lambda: setattr(self.state, "cursor", self.state.cursor + 1),
            "list": lambda: self.history.append(None),
            "dict": lambda: self.counts.update(calls=self.counts["calls"] + 1),
        }[self.where]()

    def golden(self, x):
        result = x + self.read()
        self.advance()
        return result

    @compmode.operation(golden=golden)
    def add(self, x, is_early):
        if is_early:
            self.advance()
        result = x + self.read()
        if not is_early:
            self.advance()
        return result


@pytest.mark.parametrize("where", ["attribute", "inner object", "list", "dict"])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_golden_sees_self_as_it_was(where, is_early):
    positions = Positions(where)
    compmode.register_golden(Positions.add)(lambda self, x, _: Positions.golden(self, x))
    with compmode.comparison_mode(diagnose=0) as run:
        for _ in range(3):
            positions.add(torch.randn(8), is_early)
    assert positions.read() == 3
    assert (run.unchecked, run.culprit_count) == ([], 3 * is_early)


class Slotted:
    __slots__ = ("value",)


HELD = {
    "tensor": (lambda: torch.zeros(()), lambda held: held.value.add_(1)),
    "tensor through data": (lambda: torch.zeros(()), lambda held: held.value.data.add_(1)),
    "tensor's data": (lambda: torch.zeros(()), lambda held: setattr(held.value, "data", torch.ones(()))),
    "array": (lambda: np.zeros(()), lambda held: held.value.fill(1)),
}


@pytest.mark.parametrize("kind", [*HELD, "slot"])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_value_that_was_overwritten_leaves_the_call_unchecked_if_the_golden_reads_it(kind, is_read):
    make, change = HELD.get(kind) or (int, lambda held: setattr(held, "value", 1))
    held = Slotted() if kind == "slot" else types.SimpleNamespace()
    held.value = make()

    @compmode.operation(golden=lambda x, held: x + float(held.value) if is_read else x + 1)
    def early(x, held):
        change(held)
        return x + float(held.value)

    with compmode.comparison_mode() as run:
        early(torch.randn(8), held)
    assert not run.mismatches
    assert ("which the op may have changed" in reasons(run), run.ok) == (is_read, not is_read)


def test_a_golden_cannot_draw_from_the_generator_of_self():
    class Noisy:
        source = None

        @compmode.operation(golden=lambda self, x: x * self.source.random())
        def run(self, x):
            return x * self.source.random()

    def program():
        noisy = Noisy()
        noisy.source = random.Random(0)
        return noisy.run(torch.ones(2)), noisy.source.random()

    assert not like_a_plain_run(program).mismatches


def test_a_golden_may_use_what_lies_beside_a_changed_buffer():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        @compmode.operation(
            golden=lambda self, x: (
                (x - x.mean(0)) / (x.var(0, False) + self.norm.eps).sqrt() * self.norm.weight
            )
        )
        def forward(self, x):
            return self.norm(x)

    with compmode.comparison_mode() as run:
        Block()(torch.randn(8, 4))
    assert run.ok, run.summary()


@pytest.mark.parametrize("is_pure", [False, True])
def test_a_checked_graph_repeats_no_side_effect(is_pure):
    seen = []
    body = (lambda x: x * 2) if is_pure else closing_over_a_list(seen)
    op = torch.library.custom_op(
        f"in_graph::{next(NAMES)}", body, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: op(x).sin(), backend=compmode.checked_backend("eager"))
    with compmode.comparison_mode() as run:
        compiled(torch.ones(3))
    assert (len(seen), run.ok) == (not is_pure, is_pure), run.summary()
