"""Crosses the databases of `torch.testing` with the features of PyTorch that a dispatch mode may disturb.

These tests have no expected values. Each records the bits of its results and inputs, its warnings, its
exception and the random state, and the runner requires the same record in a run as plainly. Inputs are made
and results are read in fixtures, outside the run.
"""

import hashlib
import itertools
import random
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.autograd_function_db import autograd_function_db
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.testing._internal.common_subclass import subclass_db
from torch.testing._internal.custom_op_db import custom_op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import checkpoint

PLAIN = (torch.Tensor, torch.nn.Parameter)

# The first dual tensor of a process loads more of PyTorch, with warnings that must not fall to one test.
with forward_ad.dual_level():
    forward_ad.make_dual(torch.ones(1), torch.ones(1))


class Program(torch.nn.Module):
    """A call as a function of its floating tensors alone, which is the form that every feature takes."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        self.leaves, self.spec = tree_flatten((args, kwargs))
        self.places = [place for place, leaf in enumerate(self.leaves) if is_floating(leaf)]
        self.inputs = [self.leaves[place].detach() for place in self.places]

    def forward(self, *inputs):
        given = dict(zip(self.places, inputs, strict=True))
        args, kwargs = tree_unflatten([given.get(*pair) for pair in enumerate(self.leaves)], self.spec)
        return self.function(*args, **kwargs)


def is_floating(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def with_backward(function, inputs):
    inputs = [x.detach().requires_grad_() if is_floating(x) else x for x in inputs]
    outputs = function(*inputs)
    if roots := [y for y in tree_leaves(outputs) if is_floating(y) and y.requires_grad]:
        torch.autograd.backward(roots, [torch.ones_like(y) for y in roots])
    return outputs, [x.grad for x in inputs if is_floating(x)]


def with_vmap(program):
    batches = [torch.stack([x, x]) for x in program.inputs]
    return with_backward(torch.vmap(program, randomness="different"), batches)


def with_forward_ad(program):
    with forward_ad.dual_level():
        outputs = program(*(forward_ad.make_dual(x, torch.ones_like(x)) for x in program.inputs))
        return [tuple(forward_ad.unpack_dual(y)) if is_floating(y) else y for y in tree_leaves(outputs)]


def with_checkpoint(program):
    return with_backward(lambda *inputs: checkpoint(program, *inputs, use_reentrant=False), program.inputs)


def with_autocast(program):
    return with_backward(torch.autocast("cpu", torch.bfloat16)(program), program.inputs)


def with_inference_mode(program):
    with torch.inference_mode():
        return program(*(x.clone() for x in program.inputs))


def with_export(program):
    return torch.export.export(program, tuple(program.inputs)).module()(*program.inputs)


def with_number(program):
    return with_backward(program, [*program.inputs[:-1], 1.5])


def with_complex_number(program):
    return with_backward(lambda x, *rest: program(1j * x, *rest), program.inputs)


FEATURES = {
    "vmap": with_vmap,
    "forward_ad": with_forward_ad,
    "checkpoint": with_checkpoint,
    "autocast": with_autocast,
    "inference_mode": with_inference_mode,
    "export": with_export,
    "number": with_number,
    "complex_number": with_complex_number,
}


class Entry(NamedTuple):
    name: str
    build: Callable[[], Program]
    features: list[str]


def second(samples):
    """The first sample is often a scalar or empty."""
    if not (samples := list(itertools.islice(samples, 2))):
        pytest.skip("it has no sample")
    return samples[-1]


def op_entry(database, op):
    def build():
        # `op.sample_inputs` inspects the whole stack, which takes longer than the test.
        sample = second(op.sample_inputs_func(op, "cpu", torch.float32, False))
        return Program(op.op, (sample.input, *sample.args), sample.kwargs)

    applies = {
        "forward_ad": op.supports_forward_ad,
        "checkpoint": op.supports_autograd,
        "number": type(op).__name__ == "BinaryUfuncInfo" or database != "op",
        "complex_number": op.supports_autograd and op.supports_dtype(torch.complex64, "cpu"),
    }
    return Entry(f"{database}.{op.full_name}", build, [name for name in FEATURES if applies.get(name, True)])


def module_entry(info):
    def build():
        sample = second(info.module_inputs_func(info, "cpu", torch.float32, False, training=True))
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        return Program(module, sample.forward_input.args, sample.forward_input.kwargs)

    # Under vmap a lazy module fails halfway, and its weights hold whatever was in memory.
    left_out = {"number", "complex_number", *(("vmap", "export") if info.is_lazy else ())}
    return Entry(f"module.{info.name}", build, [name for name in FEATURES if name not in left_out])


def subclass_entry(info):
    def build():
        return Program(lambda x, y: x * y + x, (info.create_fn((3,)), torch.randn(3)), {})

    return Entry(f"subclass.{info.name}", build, list(FEATURES))


def entries():
    for database, ops in (("op", op_db), ("custom_op", custom_op_db), ("function", autograd_function_db)):
        for op in ops:
            # The `empty` family returns whatever was in memory.
            if op.supports_dtype(torch.float32, "cpu") and "empty" not in op.name:
                yield op_entry(database, op)
    yield from map(module_entry, module_db)
    yield from map(subclass_entry, subclass_db.values())


def cases():
    for index, entry in enumerate(entries()):
        for feature in entry.features:
            # An export takes many times as long as the rest, and treats most of `op_db` alike.
            if feature != "export" or index % (16 if entry.name.startswith("op.") else 3) == 0:
                yield pytest.param(entry.build, FEATURES[feature], id=f"{entry.name}-{feature}")


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def describe(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if type(value) not in PLAIN:
        if torch.nn.parameter.is_lazy(value):
            return "lazy"
        attributes = [*vars(value).values(), getattr(value, "elem", None)]  # LoggingTensor uses a slot.
        inner = [describe(x) for x in attributes if isinstance(x, torch.Tensor)]
        return f"{type(value).__name__}({inner or describe(value.as_subclass(torch.Tensor))})"
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1)
    bits = digest(flat.view(torch.uint8).numpy())
    layout = value.stride() if value.layout == torch.strided else value.layout
    history = type(value.grad_fn).__name__
    return f"{value.dtype} {tuple(value.shape)} {layout} {history} {bits} {flat[:2].tolist()}"


@pytest.fixture
def observe(record_property):
    """Calls a function of a program, and records all that the program could notice of that call."""
    seen = {}

    def call(function, program):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen.update(program=program, warnings=caught)
            try:
                seen["results"] = function(program)
            except Exception as error:
                seen["exception"] = f"{type(error).__name__}: {error}".splitlines()[0]

    # PyTorch gives some warnings only once, which would tie a test to those that ran before it.
    torch.set_warn_always(True)
    yield call
    torch.set_warn_always(False)
    program = seen["program"]
    state = [program.leaves, [(x, x.grad) for x in program.parameters()], list(program.buffers())]
    generators = (torch.get_rng_state().numpy(), np.random.get_state()[1], repr(random.getstate()).encode())
    record_property("exception", seen.get("exception"))
    record_property("results", [describe(x) for x in tree_leaves(seen.get("results"))])
    record_property("inputs and state", [describe(x) for x in tree_leaves(state) if torch.is_tensor(x)])
    # Only those of inputs: under any dispatch mode a new tensor's counter may start lower.
    given = [*filter(torch.is_tensor, program.leaves), *program.parameters()]
    record_property("versions", [x._version for x in given if type(x) in PLAIN and not x.is_inference()])
    record_property("warnings", [f"{w.category.__name__}: {str(w.message)[:100]}" for w in seen["warnings"]])
    record_property("random state", [*map(digest, generators), np.random.get_state()[2]])


@pytest.fixture
def program(request):
    built = request.param()
    if not built.inputs:
        pytest.skip("it takes no floating tensor")
    return built


@pytest.mark.parametrize(("program", "feature"), list(cases()), indirect=["program"])
def test_call(program, feature, observe):
    observe(feature, program)


def small_model():
    return Program(torch.nn.Linear(3, 2), (torch.randn(4, 3),), {})


def optimizer_cases():
    for info in optim_db:
        kernels = ["foreach"] * ("foreach" in info.supported_impls) + ["fused"] * (
            "cpu" in info.supports_fused_on
        )
        for kernel, feature in itertools.product([None, *kernels], ("vmap", "checkpoint", "autocast")):
            yield pytest.param(info, kernel, FEATURES[feature], id=f"{info.name}-{kernel}-{feature}")


@pytest.mark.parametrize("program", [small_model], indirect=True, ids=["linear"])
@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["number", "tensor"])
@pytest.mark.parametrize(("info", "kernel", "feature"), list(optimizer_cases()))
def test_optimizer(program, info, kernel, feature, rate, observe):
    def train(program):
        options = {**second(info.optim_inputs_func(device="cpu")).kwargs, "lr": rate(0.01)}
        optimizer = info.optim_cls([program.function.weight], **options, **({kernel: True} if kernel else {}))

        def closure():
            optimizer.zero_grad()
            return feature(program)[0].sum().item()

        return [optimizer.step(closure) for _ in range(2)], optimizer.state_dict()["state"]

    observe(train, program)
