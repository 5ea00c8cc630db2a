"""Turns the other benchmarks into rows."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import zoo
from ..outside import fields, labels, libraries, scoring
from ..outside.case import Case
from ..outside.fields import accuracy
from ..zoo.aten import graded_as_aten_op, lone_op
from ..zoo.rules import graded_as_wrapped_op
from .row import HEALTHY, WRONG, Row, watched

PRETRAINED = ("distilbert/distilgpt2", "google-t5/t5-small")
SHAPES_PER_OP = 2


def of_the_zoo(seeds: range) -> Iterator[Row]:
    for trial in (trial for seed in seeds for trial in zoo.trials(seed)):
        expected = WRONG if trial.kernel.faulty else HEALTHY
        yield Row(str(trial), expected, functools.partial(graded_as_wrapped_op, trial))
        if lone_op(trial) is not None:
            yield Row(f"{trial}, as an ATen op", expected, functools.partial(graded_as_aten_op, trial))


def of_the_outside_set(cache: Path | None) -> Iterator[Row]:
    return _replayed(libraries.load("cpu"), labels.counts, cache)


def of_the_fields(cache: Path | None) -> Iterator[Row]:
    """The fresh group of that set stays out of the corpus, so that its figures measure something."""
    return _replayed([*fields.load("open"), *fields.load("held-out")], accuracy.counts, cache)


def _replayed(kernels, counts, cache: Path | None) -> Iterator[Row]:
    """Each kernel runs once, or never if `cache` has its results, so that a row costs only the judge."""
    for kernel in kernels:
        for twin in (Case(kernel, dtype, 0, "cpu") for dtype in kernel.dtypes):
            for name, (is_faulty, results) in _recorded(twin, counts, cache).items():
                case = replace(twin, kernel=replace(kernel, run=_replaying(results, kernel.gradients)))
                yield Row(
                    name, WRONG if is_faulty else HEALTHY, lambda case=case: scoring.verdict(case).grade
                )


def _recorded(twin: Case, counts, cache: Path | None) -> dict[str, tuple[bool, list[torch.Tensor]]]:
    """The results of a healthy case, and of those of its mutants that count."""
    path = cache and cache / f"{twin}.pt"
    if path and path.exists():
        return torch.load(path)
    mutated = (replace(twin, mutant=mutant) for mutant in twin.kernel.mutants)
    cases = [twin, *(case for case in mutated if counts(case, twin))]
    found = {str(case): (case is not twin, case.results) for case in cases}
    if path:
        torch.save(found, path)
    return found


def _replaying(results: list[torch.Tensor], gradients: tuple[int, ...]):
    count = len(results) - len(gradients)

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.arguments = len(args)
            outputs = tuple(output.clone() for output in results[:count])
            return outputs if count > 1 else outputs[0]

        @staticmethod
        def backward(ctx, *upstream):
            by_position = dict(zip(gradients, results[count:], strict=True))
            return tuple(by_position[i].clone() if i in gradients else None for i in range(ctx.arguments))

    return Replay.apply


def of_models() -> Iterator[Row]:
    """The stock CPU kernels, on what pretrained models and a training step give them."""
    from .. import models

    for name in (*PRETRAINED, models.TRAINING):
        for dtype in (torch.float16 if name == models.TRAINING else torch.float32, torch.bfloat16):
            torch.manual_seed(0)
            is_training = name == models.TRAINING
            work = models.training("cpu", dtype, 1) if is_training else models.pretrained(name, "cpu", dtype)
            with _Captured() as captured:
                work()
            for op, calls in captured.calls.items():
                for shapes, call in calls.items():
                    yield Row(
                        f"{name}, {dtype}, {op}, {shapes}", HEALTHY, functools.partial(_again, op, *call)
                    )


def _again(op, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))  # the op may write to them
    return watched(lambda: op(*args, **kwargs))


class _Captured(TorchDispatchMode):
    """Keeps the arguments of each op's first few calls that compute on floats and differ in shape."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        floats = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.is_floating_point()]
        if floats and not op.is_view and not any(word in str(op) for word in ("empty", "view")):
            calls, shapes = self.calls.setdefault(op, {}), str([list(x.shape) for x in floats[:3]])
            if shapes not in calls and len(calls) < SHAPES_PER_OP:
                calls[shapes] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
        return op(*args, **kwargs)
