"""Describes one dispatched op to the engine."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

from compmode import tensors
from compmode.adapters import torch_tensors
from compmode.engine import state
from compmode.engine.call import AFTER_OPTIMIZER, Args, Call, Context, Kwargs, Reading
from compmode.engine.inputs import tensors_in
from compmode.frontends import (
    aten_goldens,
    backend_flags,
    dtypes,
    fallback,
    goldens,
    repeats,
    user_goldens,
    views,
)
from compmode.repro.case import Target, source_of
from compmode.rules import device_only, kinds, random_draws, schemas
from compmode.rules.registry import rule_for
from compmode.rules.rule import Outputs, Settled, require

_OVERWRITES_SELF = frozenset(("copy", "fill", "zero", "_foreach_copy", "_foreach_zero", *random_draws.MODELS))
# These take only the shape and dtype of their first argument.
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like", "new_")
_READS_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias_copy")
_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")


def written_arguments(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Any]:
    also = rule_for(op).also_writes
    if not schemas.written(op) and also is None:
        return []
    named = schemas.bind(op, args, kwargs)
    return [
        named[name]
        for name in dict.fromkeys((*schemas.written(op), *(also(named) if also else ())))
        if name in named
    ]


def describe(
    op: OpOverload,
    args: Args,
    kwargs: Kwargs,
    run: Callable[[], Any],
    device: torch.device,
    draws: repeats.Draws,
) -> Call:
    name, family = str(op), schemas.family(op)
    registered = goldens.for_overload(op)
    no_golden = "" if registered else aten_goldens.why_no_golden(op, args, kwargs)
    readings: tuple[Reading, ...] = ()
    if registered is not None:
        readings = user_goldens.readings(lambda args, kwargs: registered(*args, **kwargs))
    elif not no_golden:
        readings = aten_goldens.readings(op, args, kwargs, device.type)
        if family in random_draws.RULES:
            readings = (_watching_for_repeats(readings[0], op, device, kwargs.get("generator"), draws),)
    unread = [kwargs[out] for out in schemas.out_arguments(op)]
    if family.startswith(_SHAPE_ONLY) or (family in _OVERWRITES_SELF and "self" in schemas.written(op)):
        unread.append(args[0])
    writes = written_arguments(op, args, kwargs)
    backend = functools.partial(backend_flags.for_aten, family, device.type)
    if device.type in ("cuda", "xpu") and schemas.bind(op, args, kwargs).get("non_blocking"):
        run = functools.partial(_run_and_wait, run, device)
    call = Call(
        name,
        args,
        kwargs,
        run,
        readings,
        no_golden,
        argument_names=_argument_names(op),
        writes=writes,
        on_cpu=functools.partial(fallback.aten, op, args, kwargs, device, writes, readings[0])
        if readings
        else None,
        target=functools.partial(_target, op),
        consumes=[schemas.bind(op, args, kwargs)[name] for name in rule_for(op).scratch],
        unread=unread,
        dispatched=True,
        raise_later=_raise_when_backward_ends if _cannot_raise(device) else None,
        elementwise_lists=family.startswith(("_foreach", *_OPTIMIZERS)),
        casts=family in kinds.CASTS or kwargs.get("dtype") is not None,
        jumps=aten_goldens.jumps(op, kwargs),
        restarts_drift=AFTER_OPTIMIZER if family.startswith(_OPTIMIZERS) else "",
        backend=backend if op.namespace == "aten" else backend_flags.with_launches(backend),
        check_dtypes=functools.partial(dtypes.check_aten, op) if op.namespace == "aten" else None,
        comparable=functools.partial(aten_goldens.cropped_logsumexp, args)
        if name in device_only.LOGSUMEXP_OUTPUTS
        else None,
    )
    return _given_the_storage(call, op) if family in _READS_STORAGE and registered is None else call


def _given_the_storage(call: Call, op: OpOverload) -> Call:
    """These ops index the storage, not the view that they are given, so the golden gets all of it."""
    base = call.args[0]
    if not torch_tensors.is_plain(base) or base.layout != torch.strided:
        return dataclasses.replace(call, readings=(), no_golden="it reads a storage that its tensor hides")
    geometry, whole = (base.shape, base.stride(), base.storage_offset()), torch_tensors.whole_storage(base)
    if geometry[2] == 0 and base.is_contiguous() and base.numel() == whole.numel():
        return call

    def golden(args: Args, kwargs: Kwargs, context: Context) -> Any:
        return op(args[0].clone().as_strided(*geometry), *args[1:], **kwargs)

    readings = (Reading(golden, widen=False, exact=True),)
    return dataclasses.replace(call, args=(whole, *call.args[1:]), readings=readings, target=None)


def describe_view(made: views.ViewCall, name: str, draws: repeats.Draws, place: int | None = None) -> Call:
    """A view that has been taken. With `place`, one output of it, to be compared again after a write."""
    op, args, kwargs, result = made
    call = describe(op, args, kwargs, lambda: result, args[0].device, draws)
    call.name, call.on_cpu, call.is_view = name, None, True
    if place is None:
        call.misplaced = views.misplaced(*made)
        return call
    call.diagnose = lambda: "it gave a copy, and a write to that or to its base has not reached the other"
    call.target = None
    call.readings = [
        dataclasses.replace(reading, golden=functools.partial(_one_output, reading, place), op=None)
        for reading in call.readings[:1]
    ]
    return call


def _one_output(reading: Reading, place: int, args: Args, kwargs: Kwargs, context: Context) -> Any:
    return tensors_in(reading.golden(args, kwargs, context))[place]


def _run_and_wait(run: Callable[[], Any], device: torch.device) -> Any:
    """A non-blocking copy to pinned memory returns before the host's tensor holds the values."""
    result = run()
    torch.accelerator.current_stream(device).synchronize()
    return result


def _target(op: OpOverload) -> Target:
    definition = source_of(getattr(OPDEFS.get(op._schema.name), "_init_fn", None))
    return Target(str(op), overload=True, source=definition and definition._replace(name=""))


def _cannot_raise(device: torch.device) -> bool:
    """On a backend written in Python, an error that leaves a dispatch mode in backward aborts the process."""
    return device.type == torch._C._get_privateuse1_backend_name() and torch._C._current_graph_task_id() != -1


def _raise_when_backward_ends(error: Exception) -> None:
    def raise_it() -> None:
        raise error

    torch.autograd.Variable._execution_engine.queue_callback(raise_it)


@functools.cache
def _argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def _watching_for_repeats(
    reading: Reading, op: OpOverload, device: torch.device, generator: Any, draws: repeats.Draws
) -> Reading:
    with state.on_host():
        before = repeats.generator_state(device, generator)
    check_distribution = reading.settle
    if before is None or check_distribution is None:
        return reading

    def settle(args: Args, kwargs: Kwargs, actual: Outputs, golden: Outputs) -> Settled:
        settled = check_distribution(args, kwargs, actual, golden)
        for place, drawn in settled.items():
            if random_draws.cannot_recur(schemas.family(op), schemas.bind(op, args, kwargs), drawn):
                after = repeats.generator_state(device, generator)
                untouched = "self" in schemas.written(op) and tensors.same_bits(args[0], drawn)
                require(
                    not (untouched and after == before), place, "nothing was drawn: the tensor is as it was"
                )
                draws.check((op, device, drawn.shape, drawn.dtype), drawn, before, after, place)
        return settled

    return dataclasses.replace(reading, settle=settle)
