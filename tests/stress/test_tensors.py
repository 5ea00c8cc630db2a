"""Unusual tensors and containers: a verdict or a reason, and the same results as a plain run."""

import collections
import dataclasses

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import compmode
from tests.stress.harness import REPEATS, like_a_plain_run, reasons

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tagged(torch.Tensor):
    pass


class Counting(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls += func is torch.Tensor.add
        return super().__torch_function__(func, types, args, kwargs)


class Picky(torch.Tensor):
    """Like many a library's subclass, it refuses what it does not know."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func not in (torch.Tensor.add, torch.Tensor.mul):
            raise NotImplementedError(f"Picky has no {func}")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def ragged(layout):
    return torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=layout)


READABLE = {
    "complex": lambda device: torch.randn(3, 4, dtype=torch.complex64).to(device),
    "conjugated": lambda device: torch.randn(3, 4, dtype=torch.complex64).to(device).conj(),
    "negated": lambda device: torch.randn(3, 4, dtype=torch.complex64).to(device).conj().imag,
    "real part": lambda device: torch.randn(3, 4, dtype=torch.complex64).to(device).real,
    "zero-size": lambda device: torch.randn(0, 4).to(device),
    "empty slice": lambda device: torch.randn(3, 4).to(device)[3:],
    "0-d": lambda device: torch.randn(()).to(device),
    "0-d view": lambda device: torch.randn(5).to(device)[3],
    "broadcast": lambda device: torch.randn(1, 4).to(device).expand(3, 4),
    "overlapping": lambda device: torch.randn(9).to(device).unfold(0, 4, 1),
    "other dtype's view": lambda device: torch.randn(4).to(device).view(torch.int16),
    "not finite": lambda device: torch.tensor([float("nan"), float("inf"), -0.0, 3e38]).to(device),
    "parameter": lambda device: torch.nn.Parameter(torch.randn(3).to(device)),
    "subclass": lambda device: torch.randn(3).to(device).as_subclass(Tagged),
    "function subclass": lambda device: torch.randn(3).to(device).as_subclass(Counting),
}
UNREADABLE = {
    "coo": lambda: torch.randn(3, 4).relu().to_sparse(),
    "csr": lambda: torch.randn(3, 4).relu().to_sparse_csr(),
    "nested": lambda: ragged(torch.strided),
    "jagged": lambda: ragged(torch.jagged),
    "meta": lambda: torch.empty(3, 4, device="meta"),
    "mkldnn": lambda: torch.randn(3, 4).to_mkldnn(),
    "wrapper subclass": lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    "picky subclass": lambda: torch.randn(3).as_subclass(Picky),
}
OPTIONS = [{}, {"sample": 2}, {"memory_budget": 64}, {"steps": 5}]


def twice(x):
    return x + x


doubled = compmode.operation(golden=twice, name="doubled")(twice)
tripled = compmode.operation(golden=twice, name="tripled")(lambda x: x + x + x)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("kind", READABLE)
def test_readable_tensors_get_verdicts(kind, device, options):
    def program():
        x = READABLE[kind](device)
        y = doubled(doubled(x))
        return x, doubled(x), y * x, x.sum(), y.detach().clone().add_(x.detach())

    run = like_a_plain_run(program, devices=device, **options)
    assert not run.mismatches
    assert run.ok == ("steps" not in options), reasons(run)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", UNREADABLE)
def test_other_tensors_get_a_verdict_or_a_reason(kind, options):
    def program():
        x = UNREADABLE[kind]()
        return doubled(torch.ones(3)), doubled(x), (x + x) * 2

    run = like_a_plain_run(program, devices="cpu", **options)
    assert not run.mismatches
    assert "checking it raised" not in reasons(run)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_wrong_op_on_them_never_passes_for_having_passed_on_dense_ones(kind):
    x, dense = UNREADABLE[kind](), torch.zeros(3, 4)
    with compmode.comparison_mode() as run:
        for _ in range(REPEATS):
            tripled(dense)
        for _ in range(REPEATS):
            tripled(x)
    assert run.culprit_count + sum(record.count for record in run.unchecked) == REPEATS


def test_quantized():
    def program():
        q = torch.quantize_per_tensor(torch.randn(3, 4), 0.1, 3, torch.quint8)
        return q.relu(), q.dequantize() + 1, compmode.operation(golden=torch.relu)(torch.relu)(q)

    run = like_a_plain_run(program, devices="cpu")
    assert not run.mismatches
    assert "quantized tensors are not compared" in reasons(run)


def test_sparse_gradients_and_values_written_through_a_sparse_tensor():
    def program():
        table = torch.nn.Embedding(6, 3, sparse=True)
        table(torch.tensor([1, 1, 4])).sum().backward()
        torch.optim.SGD(table.parameters(), lr=0.1).step()
        sparse = torch.eye(3).to_sparse()
        values = sparse.values()
        before = values + 1
        sparse.mul_(2)
        return table.weight * 1, before, values + 1

    assert not like_a_plain_run(program, devices="cpu").mismatches


@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_storage_that_changes_under_its_views(device, options):
    def program():
        x = torch.randn(8).to(device) * 3
        seen = [x * 2, x * 2]
        x[:1].expand(4).fill_(2)
        x.view(torch.int32)[2:4] += 1
        seen.append(x * 2)
        x.resize_(20)[8:] = 1
        seen.append(x * 2)
        x.resize_(4, 5).t_()
        seen.append(x * 2)
        x.data = torch.randn(8).to(device)
        torch.add(x[:4], x[4:], out=x[:4])
        seen.append(x * 2)
        x.untyped_storage().resize_(0)
        x.untyped_storage().resize_(32)
        return seen, x.fill_(1) * 2

    run = like_a_plain_run(program, devices=device, **options)
    assert run.ok, run.summary()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_tensor_whose_storage_was_freed_is_not_read(device):
    def ones(x):
        return torch.ones(x.shape)

    def program():
        x = torch.randn(8).to(device)
        results = [op(x) for _ in range(REPEATS)]
        x.untyped_storage().resize_(0)
        return results, op(x), torch.zeros_like(x)

    op = compmode.operation(golden=ones)(ones)
    run = like_a_plain_run(program, devices=device)
    assert not run.mismatches
    assert "its storage has been freed" in reasons(run)


def test_an_argument_whose_attributes_raise():
    class Config:
        def __getattr__(self, name):
            raise KeyError(name)

    bare = compmode.operation(name="bare")(lambda config, x: -x)
    checked = compmode.operation(golden=lambda config, x: -x)(lambda config, x: -x)
    run = like_a_plain_run(lambda: [op(Config(), torch.ones(2)) for op in (bare, checked)])
    assert (run.checked, [record.op for record in run.unchecked]) == (REPEATS, ["bare"])


def test_function_transforms():
    def program():
        x = torch.randn(3, 4)
        slopes = torch.func.grad(lambda x: doubled(x).sin().sum())(x)
        return torch.vmap(doubled)(x), slopes, torch.func.jvp(doubled, (x,), (x,))

    assert not like_a_plain_run(program, devices="cpu").mismatches


@dataclasses.dataclass
class Node:
    value: torch.Tensor
    parent: "Node | None" = None

    def __getitem__(self, _):
        return self.value


def looped(kind, x):
    if kind is list:
        box = [x]
        box += box, box
    elif kind is Node:
        box = Node(x)
        box.parent = Node(x, box)
    elif kind is tuple:
        box = [x]
        for _ in range(3000):
            box = (x, box)
    else:
        box = kind({0: x})
        box[1] = box
    return box


LOOPS = [list, dict, collections.UserDict, Node, tuple]


class First(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, box):
        return -x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


compmode.operation(golden=lambda x, box: -x)(First)


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
@pytest.mark.parametrize("kind", LOOPS)
def test_arguments_that_hold_themselves(kind, options):
    class Holder:
        @compmode.operation(golden=lambda box, y: box[0].add_(y))
        def add_(self, box, y):
            box[0].numpy()[:] += 1

    def program():
        x = doubled(torch.randn(3))
        Holder().add_(looped(kind, x), 1)
        compmode.operation(name="no golden")(lambda box: box)(looped(kind, x))
        y = First.apply(torch.randn(3, requires_grad=True), looped(kind, x))
        y.sum().backward()
        return doubled(x), y

    run = like_a_plain_run(program, **options)
    assert not run.mismatches
    assert ("nested too deeply" if kind is tuple else "holds itself") in reasons(run)


@pytest.mark.parametrize("kind", LOOPS[:4])
@pytest.mark.parametrize("repair", [False, True])
def test_outputs_that_hold_themselves_are_compared(kind, repair, tmp_path):
    op = compmode.operation(golden=lambda x: looped(kind, -x), name="loop")(lambda x: looped(kind, -x.abs()))
    assert like_a_plain_run(lambda: op(torch.rand(3))[0]).ok
    with compmode.comparison_mode(repair=repair) as run:
        op(-torch.rand(3))
    assert run.culprit_count == 1
