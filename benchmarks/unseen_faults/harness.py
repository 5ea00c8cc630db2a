"""Declares faults and runs them. A fault's docstring states its true cause."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@dataclass
class Fault:
    cause: str
    inputs: Callable
    healthy: Callable
    faulty: Callable
    op: Callable | None = None  # the ATen op that `faulty` replaces while `healthy` runs

    def arguments(self):
        torch.manual_seed(0)
        return self.inputs()

    def device(self):
        return Replace(self.op, self.faulty) if self.op else contextlib.nullcontext()


FAULTS: dict[str, Fault] = {}


class Replace(TorchDispatchMode):
    def __init__(self, op, faulty):
        super().__init__()
        self.op, self.faulty = op, faulty

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is self.op:
            return self.faulty(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def cast(tree, source, target):
    return tree_map_only(torch.Tensor, lambda t: t.to(target) if t.dtype == source else t, tree)


def in_float32(function):
    """Computes 16-bit inputs in float32 and rounds once, as a fused kernel does."""

    @functools.wraps(function)
    def fused(*args):
        narrow = [a.dtype for a in args if isinstance(a, torch.Tensor) and a.dtype in (F16, BF16)]
        return cast(function(*cast(args, narrow[0], F32)), F32, narrow[0]) if narrow else function(*args)

    return fused


def kernel(golden, inputs):
    def declare(faulty):
        FAULTS[faulty.__name__] = Fault(faulty.__doc__, inputs, golden, in_float32(faulty))

    return declare


def backend(op, inputs, program=None):
    def declare(faulty):
        FAULTS[faulty.__name__] = Fault(faulty.__doc__, inputs, program or op, faulty, op)

    return declare


def normal(*shapes, dtype=F32, scale=1.0, mean=0.0, then=tuple):
    """Makes one random tensor for each shape, followed by the arguments that `then` gives."""
    return lambda: (*((torch.randn(s) * scale + mean).to(dtype) for s in shapes), *then())


def ints(*shapes, low=0, high, dtype=torch.int64, then=tuple):
    return lambda: (*(torch.randint(low, high, s).to(dtype) for s in shapes), *then())


def backward(forward):
    """A program that runs `forward` and gives the gradient of its first argument."""

    def program(x, *rest):
        y = forward(x.requires_grad_(), *rest)
        return torch.autograd.grad(y, x, torch.randn_like(y))

    return program


def diagnose(fault):
    """The first culprit's diagnosis and its causes, or None if there is no culprit."""
    import compmode

    # The op's name must not give the cause away.
    call = (
        fault.healthy if fault.op else compmode.operation(name="kernel", golden=fault.healthy)(fault.faulty)
    )
    args = fault.arguments()
    with fault.device(), compmode.comparison_mode(devices="cpu", diagnose=20) as run:
        call(*args)
    if not run.culprits:
        return None, []
    return run.culprits[0].diagnosis or "", list(run.culprits[0].causes)
