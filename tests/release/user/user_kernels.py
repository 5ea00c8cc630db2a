"""A user's code, which the stored reproducers import by name: add to it, and rename nothing."""

import contextlib
import functools
import importlib
import os

import pytest
import torch

import compmode
import golden


def error():
    """In the environment, so that it also reaches other processes."""
    return 0.5 if os.environ.get("USER_FAULT") else 0.0


@contextlib.contextmanager
def fault(module=None):
    """Spoils every kernel here, and the `tanh` of a library's module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USER_FAULT", "1")
        if module:
            library = importlib.import_module(module)
            patch.setattr(library, "tanh", functools.wraps(library.tanh, updated=())(lambda x: x))
        yield


def doubled(x, **_):
    return x * 2


@compmode.operation(golden=doubled)
def double(x, **_):
    return x * (2 + error())


@compmode.operation(golden=golden.relu, checker="allclose")
def relu(x):
    return x.relu() + error()


@compmode.operation(golden=lambda x: x * 3, mutates="x", precision="bfloat16")
def triple(x):
    return x.mul_(3 + error())


@compmode.operation(golden=doubled)
class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * (2 + error())


@compmode.operation(golden=doubled)
class DoubleWithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 + error())


@compmode.operation(golden=lambda x: (x + 8) - 8)
def imprecise(x):
    return (x.float() + 8).bfloat16() - 8


def train():
    """One training step, for recordings. A fault changes the weight of module 2."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.linspace(-1, 2, parameter.numel()).view_as(parameter))
        model[2].weight += error()
    model(torch.linspace(-1, 1, 6).view(2, 3)).square().sum().backward()


def record_job(folder):
    """Two ranks, each with its own report file and its own recording."""
    for rank in "01":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RANK", rank)
            patch.setenv("WORLD_SIZE", "2")
            with compmode.comparison_mode(report=folder, record=True, devices="cpu"):
                train()


@torch.library.custom_op("user_kernels::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / (2 if x.is_cpu else 2 + error())


class Box:
    def __init__(self, values):
        self.values = values

    def __mul__(self, factor):
        return Box(self.values * factor)


class BoxAdapter(compmode.TensorAdapter):
    def to_host(self, tensor):
        return tensor.values

    def from_host(self, values, like):
        return Box(values)


compmode.register_adapter(Box, BoxAdapter())


def backend(graph, examples):
    def run(*inputs):
        return torch.fx.node.map_aggregate(graph.forward(*inputs), lambda output: output * (1 + error()))

    return run
