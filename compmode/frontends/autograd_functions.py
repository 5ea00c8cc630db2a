"""Checks a `torch.autograd.Function` forward and backward, each as one op."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from compmode.adapters import registry
from compmode.adapters.registry import tensors_in
from compmode.checks.captured import Args, Kwargs
from compmode.compat import dispatch, program
from compmode.core import tree
from compmode.frontends import goldens, wrappers
from compmode.frontends.operations import Operation
from compmode.session import state

_SAVED = "_compmode_forward_inputs"
_handed_on = threading.local()  # from forward to setup_context, which is the first to get the context


def takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def forward_parameters(function: Any) -> inspect.Signature:
    found = inspect.signature(function.forward)
    return found.replace(parameters=list(found.parameters.values())[takes_context(function) :])


def wrap(function: Any, operation: Operation) -> None:
    backward_op = Operation(f"{operation.name}.backward", None, None, operation.checker, mutates=())
    skip = int(takes_context(function))
    forward, setup_context = function.forward, function.setup_context
    backward_name = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    backward = getattr(function, backward_name)

    @functools.wraps(forward)
    def checked_forward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        session = state.watching()
        _handed_on.inputs = None
        if session is None:
            return forward(*args, **kwargs)
        inputs = _host_copies(args[skip:])
        result = session.execute(operation.describe(lambda: forward(*args, **kwargs), args[skip:], kwargs))
        setattr(args[0] if skip else _handed_on, _SAVED if skip else "inputs", inputs)
        return result

    @functools.wraps(setup_context)
    def keeping_inputs(ctx: Any, *args: Any) -> Any:
        setattr(ctx, _SAVED, vars(_handed_on).pop("inputs", None))
        return setup_context(ctx, *args)

    @functools.wraps(backward)
    def checked_backward(ctx: Any, *gradients: Any) -> Any:
        __tracebackhide__ = True
        session = state.watching()
        if session is None:
            return backward(ctx, *gradients)
        return session.execute(
            _describe_backward(operation, backward_op, ctx, gradients, lambda: backward(ctx, *gradients))
        )

    function._compmode_operation = operation
    wrappers.by_name.update({operation.name: operation, backward_op.name: backward_op})
    checked_backward._compmode_operation = backward_op  # type: ignore[attr-defined]
    function.forward = staticmethod(checked_forward)
    if not skip:
        function.setup_context = staticmethod(keeping_inputs)
    if backward is not torch.autograd.Function.backward:
        setattr(function, backward_name, staticmethod(checked_backward))


def _host_copies(args: Args) -> Args | None:
    """The forward's inputs as they are now: it may not save them, and they may change before the backward."""

    def copied(path: tree.Path, leaf: Any) -> Any:
        adapter = registry.adapter_for(leaf)
        return leaf if adapter is None else registry.read(adapter, leaf).clone()

    if not any(getattr(tensor, "requires_grad", False) for tensor in tensors_in(args)):
        return None
    try:
        with dispatch.on_host():
            return tuple(tree.replace(tuple(args), registry.is_registered, copied))
    except Exception:  # the forward is reported as unchecked, with the reason
        return None


def _describe_backward(
    forward: Operation, backward: Operation, ctx: Any, gradients: Args, run: Callable[[], Any]
) -> Any:
    inputs, forward_golden = getattr(ctx, _SAVED, None), forward.golden
    golden = backward.golden
    if inputs is None or (golden is None and forward_golden is None):
        call = dataclasses.replace(backward, registered=None, name="").describe(run, gradients, {})
        return dataclasses.replace(
            call, name=backward.name, variants=(), no_golden="its forward was not checked"
        )
    needed = tuple(ctx.needs_input_grad)
    if golden is None:
        assert forward_golden is not None
        golden = functools.partial(
            _by_autograd,
            forward.caller_of(forward_golden, False),
            len(gradients),
            needed,
        )

    def needed_only(*args: Any) -> Any:
        return tuple(
            gradient if wanted else None
            for gradient, wanted in zip(_as_tuple(golden(*args)), needed, strict=False)
        )

    def as_autograd_takes_them(result: Any) -> Any:
        """It sums a broadcast gradient down to its input's shape, and reads None as zeros."""
        pairs = zip(_as_tuple(result), inputs, needed, strict=False)
        return tuple(_fitted(gradient, tensor) if wanted else None for gradient, tensor, wanted in pairs)

    operation = dataclasses.replace(backward, registered=goldens.registration(needed_only))
    if not callable(forward.precision):
        operation.precision = forward.precision
    call = operation.describe(run, (*gradients, *inputs), {})
    return dataclasses.replace(call, comparable=as_autograd_takes_them, check_dtypes=None)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _fitted(gradient: Any, like: torch.Tensor) -> Any:
    if gradient is None:
        return torch.zeros_like(like)
    if gradient.shape == like.shape or not program.is_expandable_to(like.shape, gradient.shape):
        return gradient
    return gradient.cpu().sum_to_size(like.shape)


def _by_autograd(
    golden: Callable[[Args, Kwargs], Any], count: int, needed: tuple[bool, ...], *args: Any
) -> Any:
    gradients = args[:count]
    inputs = [
        x.detach().requires_grad_() if wanted else x for x, wanted in zip(args[count:], needed, strict=True)
    ]
    leaves = [x for x, wanted in zip(inputs, needed, strict=True) if wanted]
    with torch.enable_grad():
        outputs = _as_tuple(
            golden([x.clone() if wanted else x for x, wanted in zip(inputs, needed, strict=True)], {})
        )
    pairs = [
        (y, g.to(y.dtype))
        for y, g in zip(outputs, gradients, strict=True)
        if g is not None and getattr(y, "requires_grad", False)
    ]
    if not pairs:
        raise TypeError("the forward golden cannot be differentiated: register one for the backward")
    found = iter(
        torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True)
    )
    return tuple(next(found).detach() if wanted else None for wanted in needed)
