"""Plays a tape wider than it was recorded, on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compmode.checks import aten_goldens
from compmode.compat import dispatch, schemas
from compmode.compat.pytree import tree_leaves
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.core.tensors import assign
from compmode.core.tree import mapped
from compmode.frontends import goldens
from compmode.rules import device_only, kinds
from compmode.verification.tape import Memory, Step, Tape, Window

# The judge rounds a value in the narrow format once it has met data, and takes this for data.
_ONE = torch.ones((), device="cpu")
_MADE_OF_OPS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_unwatched = dispatch.unwatched  # the judge neither rounds nor counts what is done in here


class Player:
    def __init__(self, tape: Tape, wanted: Sequence[Window]) -> None:
        self._tape = tape
        self._wanted = wanted
        self._arguments: dict[torch.dtype, list[Any]] = {}
        last_use = {w.memory: step for step in tape.steps for w in (*step.reads, *step.results) if w}
        kept = {window.memory for window in wanted}
        self._done_with: dict[int, list[Memory]] = {}
        for memory, step in last_use.items():
            if memory not in kept:
                self._done_with.setdefault(id(step), []).append(memory)

    def play(self, sources: Sequence[torch.Tensor], width: torch.dtype) -> list[torch.Tensor]:
        """The wanted windows at the end, given values for the tape's sources, which it leaves as they are."""
        if width not in self._arguments:
            self._arguments[width] = [_wide_arguments(step, width) for step in self._tape.steps]
        memory = _Memories(width)
        for source, values in zip(self._tape.sources, sources, strict=False):
            if source.is_mask:
                with _unwatched():
                    values = values.round()
            memory.fill(source.window, values, may_share=not source.window.memory.written)
        for step, arguments in zip(self._tape.steps, self._arguments[width], strict=True):
            self._tape.forks |= _play(step, arguments, memory)
            memory.free(self._done_with.get(id(step), ()))
        return [_in_own_codes(memory.view(window), window.dtype) for window in self._wanted]


class _Memories:
    def __init__(self, width: torch.dtype) -> None:
        self.width = width
        self._flat: dict[Memory, torch.Tensor] = {}

    def view(self, window: Window) -> torch.Tensor:
        memory = window.memory
        if memory not in self._flat:
            dtype = tensors.widened_dtype(memory.dtype, self.width)
            self._flat[memory] = torch.zeros(memory.length, dtype=dtype)
        flat = self._flat[memory]
        if window.dtype != memory.dtype:
            flat = self._reinterpreted(flat, memory.dtype, window.dtype)
        with _unwatched():
            view = flat.as_strided(window.shape, window.strides, flat.storage_offset() + window.offset)
            return view.conj().resolve_conj() if window.conjugated else view

    def _reinterpreted(self, flat: torch.Tensor, stored: torch.dtype, seen: torch.dtype) -> torch.Tensor:
        if stored.is_complex != seen.is_complex and stored.to_real() == seen.to_real():
            return flat[: len(flat) // (1 + seen.is_complex) * (1 + seen.is_complex)].view(
                tensors.widened_dtype(seen, self.width)
            )
        return tensors.widened(flat.to(stored).view(seen), self.width)

    def fill(self, window: Window, values: torch.Tensor, may_share: bool = True) -> None:
        values = tensors.widened(values, self.width)
        if may_share and window.is_all_of(values) and not values.is_conj():
            with _unwatched():
                self._flat[window.memory] = values.as_strided((values.numel(),), (1,))
        else:
            assign(self.view(window), values)

    def free(self, memories: Sequence[Memory]) -> None:
        for memory in memories:
            self._flat.pop(memory, None)


def _wide_arguments(step: Step, width: torch.dtype) -> Any:
    op, args, kwargs = step.op, step.args, step.kwargs
    made = [torch.empty(0, dtype=window.dtype) for window in (*step.results, *step.writes) if window]
    dtype = step.reads[0].dtype if step.reads else torch.float64
    with _unwatched():
        if schemas.family(op) in kinds.STEPS and dtype.is_floating_point:
            args, kwargs = _scalars_as_recorded(op, args, kwargs, dtype)
        if op.namespace != "aten":
            return mapped(lambda _: torch.device("cpu"), torch.device, (args, kwargs))
        return aten_goldens.host_arguments(op, args, kwargs, width if made else None, made)


def _scalars_as_recorded(op: OpOverload, args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """Widening would change the meaning of `x == 0.1`, and of the defaults of `nan_to_num`."""
    if op is torch.ops.aten.nan_to_num.default or op is torch.ops.aten.nan_to_num_.default:
        named, largest = schemas.bind(op, args, kwargs), torch.finfo(dtype).max
        defaults = {"posinf": largest, "neginf": -largest}
        return [defaults.get(name) if value is None else value for name, value in named.items()], {}
    return mapped(lambda value: torch.tensor(value, dtype=dtype).item(), float, args), kwargs


def _play(step: Step, arguments: Any, memory: _Memories) -> bool:
    """Returns whether it picked other elements than the run did. The rest of the tape needs the run's."""
    args, kwargs = mapped(memory.view, Window, arguments)
    exact, forks = None, False
    if step.exact:
        with _unwatched():
            spare_args, spare_kwargs = mapped(torch.clone, torch.Tensor, (args, kwargs))
            exact = step.op(*spare_args, **spare_kwargs)
    made = _drawn(step, args, kwargs, memory) if step.draws else _computed(step, args, kwargs, memory.width)
    for place, (window, values) in enumerate(zip(step.results, made, strict=False)):
        if window is None or values is None:
            continue
        if values.shape != window.shape:
            forks = bool(step.recorded)
            values = step.recorded[place] if step.recorded else _fitted(values, window.shape)
        memory.fill(window, _rounded(step, window, values, exact))
    for window in step.writes:
        view = memory.view(window)
        values = _rounded(step, window, view, exact)
        if values is not view:
            view.copy_(values)
    return forks


def _rounded(step: Step, window: Window, values: torch.Tensor, exact: torch.Tensor | None) -> torch.Tensor:
    """A compiler may skip a cast or keep it, so a cast is a step that rounds, unless it is to float8."""
    if formats.of_dtype(window.dtype).storage_only:
        return values.to(window.dtype).to(values.dtype)
    if step.narrows and tensors.is_inexact(values.dtype):
        values = values * _ONE
    if exact is not None:  # a little noise on a mask of ones, times finfo.min, would excuse any error
        with _unwatched():
            values.copy_(exact)
    return values


def _in_own_codes(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.to(dtype) if formats.of_dtype(dtype).storage_only else values


def _drawn(step: Step, args: Any, kwargs: Any, memory: _Memories) -> list[Any]:
    if schemas.family(step.op) == "native_dropout":
        mask, chance = step.recorded[1], schemas.bind(step.op, args, kwargs)["p"]
        return [args[0] * mask * (1 / (1 - chance) if chance < 1 else 0.0), mask.clone()]
    for window, values in zip(step.writes, step.recorded, strict=False):
        memory.view(window).copy_(values)
    return list(mapped(torch.clone, torch.Tensor, step.recorded))


def _computed(step: Step, args: Any, kwargs: Any, width: torch.dtype) -> list[Any]:
    op, registered = step.op, goldens.for_overload(step.op)
    if registered is not None:
        result = registered(*args, **kwargs)
        if result is not None and not any(step.results):  # it returns what the op writes
            targets = [schemas.bind(op, args, kwargs)[name] for name in schemas.written(op)]
            for target, values in zip(tree_leaves(targets), tree_leaves(result), strict=False):
                target.copy_(torch.as_tensor(values))
        return [None if part is None else torch.as_tensor(part) for part in tree_leaves(result)]
    if str(op) in device_only.GOLDENS and "for_cpu" not in str(op):
        result = device_only.GOLDENS[str(op)](*args, **kwargs)
    elif schemas.family(op) in _MADE_OF_OPS:
        result = schemas.kernel(op, "CPU")(*args, **kwargs)
    else:
        try:
            result = op(*args, **kwargs)
        except RuntimeError:
            if step.writes:
                raise
            result = _in_recorded_dtypes(step, args, kwargs, width)
    return [result] if isinstance(result, torch.Tensor) else tree_leaves(result)


def _in_recorded_dtypes(step: Step, args: Any, kwargs: Any, width: torch.dtype) -> Any:
    """For an op with no wide kernel."""
    dtypes = iter([window.dtype for window in step.reads])
    with _unwatched():
        args, kwargs = mapped(lambda x: x.to(next(dtypes)), torch.Tensor, (args, kwargs))
        result = mapped(lambda x: tensors.widened(x, width), torch.Tensor, step.op(*args, **kwargs))
    return mapped(lambda x: x * _ONE if tensors.is_inexact(x.dtype) else x, torch.Tensor, result)


def _fitted(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """For what an op saves for its backward, which each device pads or leaves out as it likes."""
    fitted = values.new_zeros(shape)
    if fitted.numel() == values.numel():
        return values.reshape(shape)
    if fitted.dim() == values.dim():
        corner = tuple(slice(min(sizes)) for sizes in zip(shape, values.shape, strict=True))
        fitted[corner] = values[corner]
    return fitted
