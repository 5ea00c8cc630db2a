"""What a kernel and a case are, and how to run one with its backward."""

import contextlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..zoo.inputs import FLOATS, Draw
from .mutation import Mutant


@dataclass(frozen=True)
class Kernel:
    name: str
    part: str
    run: Callable[..., Any]
    golden: Callable[..., Any]
    make_args: Callable[[Draw], tuple[Any, ...]]
    mutants: tuple[Mutant, ...] = ()
    dtypes: tuple[torch.dtype, ...] = FLOATS
    gradients: tuple[int, ...] = ()  # the arguments for which it has a backward of its own
    on_host: bool = False


@dataclass(frozen=True, eq=False)
class Case:
    kernel: Kernel
    dtype: torch.dtype
    seed: int
    device: str
    mutant: Mutant | None = None

    def __str__(self) -> str:
        mutant = f" [{self.mutant.name}]" if self.mutant else ""
        return f"{self.kernel.name}{mutant}, {str(self.dtype).removeprefix('torch.')}, seed {self.seed}"

    @cached_property
    def args(self) -> tuple[Any, ...]:
        return self.kernel.make_args(self._draw("arguments"))

    @cached_property
    def results(self) -> list[torch.Tensor]:
        """The kernel's outputs, then its gradients."""
        return self.evaluate(self.operation(), self.device_args())

    @cached_property
    def exact(self) -> list[torch.Tensor]:
        args = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in self.args]
        with _KeepFloat64():
            return self.evaluate(self.kernel.golden, args)

    def device_args(self) -> list[Any]:
        device = "cpu" if self.kernel.on_host else self.device
        return [a.to(device, copy=True) if torch.is_tensor(a) else a for a in self.args]

    def operation(self, wrap=lambda function: function) -> Callable[..., Any]:
        """The kernel, passed through `wrap` as a function, or as an autograd Function if it has a backward.

        It is mutated only while it runs, since its golden may call the same library.
        """
        kernel = self.kernel
        mutated = self.mutant.applied if self.mutant else contextlib.nullcontext

        def call(*args):
            # Some kernels reuse their inputs' memory, on purpose.
            with mutated():
                return kernel.run(*(a.clone() if torch.is_tensor(a) else a for a in args))

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *args):
                ctx.args = _with_leaves(args, kernel.gradients)
                with torch.enable_grad():
                    ctx.outputs = _listed(call(*ctx.args))
                outputs = tuple(output.detach().clone() for output in ctx.outputs)
                return outputs if len(outputs) > 1 else outputs[0]

            @staticmethod
            def backward(ctx, *upstream):
                leaves = [ctx.args[i] for i in kernel.gradients]
                with mutated():
                    found = torch.autograd.grad(ctx.outputs, leaves, [grad.clone() for grad in upstream])
                by_position = dict(zip(kernel.gradients, found, strict=True))
                return tuple(by_position.get(i) for i in range(len(ctx.args)))

        return wrap(Function).apply if kernel.gradients else wrap(call)

    def evaluate(self, function, args) -> list[torch.Tensor]:
        args = _with_leaves(args, self.kernel.gradients)
        results = _listed(function(*args))
        if self.kernel.gradients:
            draw = self._draw("upstream")
            # A loss is where a backward starts.
            upstream = [(draw.normal(*r.shape) if r.ndim else torch.ones(())).to(r) for r in results]
            results += torch.autograd.grad(results, [args[i] for i in self.kernel.gradients], upstream)
        return [result.detach().cpu() for result in results]

    def _draw(self, purpose):
        # A stream for each kernel, so that adding or selecting kernels changes no other's inputs.
        seed = zlib.crc32(f"{self.seed} {self.kernel.name} {self.dtype} {purpose}".encode())
        return Draw(torch.Generator().manual_seed(seed), self.dtype, "outliers")


class _KeepFloat64(TorchFunctionMode):
    """References cast to float32 in order to widen, which would narrow a float64 run."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})


def _with_leaves(args, positions):
    return [a.detach().requires_grad_() if i in positions else a for i, a in enumerate(args)]


def _listed(outputs):
    return [outputs] if torch.is_tensor(outputs) else list(outputs)
