"""The dispatch mode through which a run sees PyTorch's ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode.capture import damage
from compmode.checks.captured import Args, Kwargs
from compmode.compat import dispatch, lazy, program, schemas
from compmode.compat.dispatch import HostMode
from compmode.compat.schemas import OpOverload
from compmode.frontends import aten_calls, canaries, collectives, goldens, repeats, views
from compmode.ops.info import OpInfo, known_ops, op_info, written_arguments
from compmode.session import state
from compmode.session.session import Session

_CONJUGATE, _NEGATIVE, _ZERO = dispatch.LAZY_VIEW_KEYS
_exclude = dispatch.exclude_key
_is_grad_enabled = torch.is_grad_enabled
_Tensor = torch.Tensor
_NOTHING = contextlib.nullcontext()
_MOST_INNER_WRITES = 256
# Dispatch modes that are themselves a device. Such a device's own front end checks its ops, so a run's
# mode lies beneath these, whichever was entered first, and sees only what they pass on.
device_modes: set[type] = set()
# By device type: a backend's wrapper of each op. It gets the run, if that is checking, and the arguments.
around_opaque_ops: dict[str, Callable[[Session | None, Any, Callable[[], Any]], Any]] = {}


class AtenMode(HostMode):
    supports_higher_order_operators = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.compmode_session = session
        self._draws = repeats.Draws()
        self._sampled_views = session.sampled_views
        self._materialised = views.Materialised()
        self._is_chosen: dict[torch.device | None, bool] = {}
        self._ordinary: set[torch.device | None] = {None, torch.device("cpu")}  # tried, and not opaque
        self._opaque: set[torch.device] = set()
        _hide_from_dynamo()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise Dynamo would run compiled code eagerly, and go on doing so after the mode has ended.
        return True

    def push(self) -> None:  # type: ignore[override]
        """Unlike `with`, this leaves PyTorch's process-wide flags alone, which threads would mix up."""
        stack = dispatch.modes()
        place = next((place for place, mode in enumerate(stack) if type(mode) in device_modes), len(stack))
        dispatch.restack([*stack[:place], self, *stack[place:]])
        dispatch.show_uploads(True)

    def pop(self) -> None:
        """Takes this mode off the stack even if one that was entered later is still on it."""
        others = [mode for mode in dispatch.modes() if mode is not self]
        dispatch.restack(others)
        dispatch.show_uploads(any(isinstance(mode, AtenMode) for mode in others))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, is_met: bool = False
    ) -> Any:
        __tracebackhide__ = True
        thread, op_state = state.thread, dispatch.thread
        facts = known_ops.get(id(func)) or op_info(func)
        kwargs = kwargs or {}
        first = args[0] if args else None
        if type(first) is list and first:
            first = first[0]
        device = (kwargs and kwargs.get("device")) or (first.device if isinstance(first, _Tensor) else None)
        if device is None and facts.is_plain and (given := schemas.with_tensors(func, args)) is not args:
            return func(*given, **kwargs)  # TorchScript's work on its own constants
        # One device does not tell of the rest: a download names the CPU, and may be all that reads a value.
        if not ((facts.is_plain and device in self._ordinary and not around_opaque_ops) or types or is_met):
            self._meet(facts, args, kwargs)
            if self._opaque:
                return self._beside_opaque(func, args, kwargs)
        was_inside = op_state.inside_op
        hidden = was_inside or thread.in_handler
        if not facts.is_plain or types:
            just_runs = False
        elif hidden:
            just_runs = not facts.writes
        elif facts.computes_nothing:
            session = self.compmode_session
            just_runs = (
                facts.view is None
                or session.location.period == session.skipped_period
                or not (next(self._sampled_views[facts.name]) and self._wants_view(args[0]))
            )
            if _is_grad_enabled():
                session.location.note_forward(not session.may_skip)
        else:
            just_runs = self.compmode_session.may_skip and self._is_skipped(facts, args, kwargs)
        if just_runs:  # the same as `dispatch.run_hidden`, at the least cost
            if not facts.computes_nothing:  # PyTorch puts the keys back itself
                _exclude(_CONJUGATE, False)
                _exclude(_NEGATIVE, False)
                _exclude(_ZERO, False)
            op_state.inside_op = True
            try:
                return facts.run(*args, **kwargs)
            finally:
                op_state.inside_op = was_inside
        if hidden:
            if not isinstance(func, OpOverload):
                return func(*args, **kwargs)
            if func.namespace in collectives.NAMESPACES:
                run = functools.partial(dispatch.run, func, args, kwargs)
                return collectives.unseen(self.compmode_session, func, args, kwargs, run)
            for tensor in _tensors(written_arguments(func, args, kwargs)):
                seen_before = self.compmode_session.shadows.touch(tensor)
                if (
                    seen_before
                    and damage.thread.inner_writes is not None
                    and len(damage.thread.inner_writes) < _MOST_INNER_WRITES
                ):
                    damage.thread.inner_writes.append(tensor)
            return dispatch.run(func, args, kwargs)
        thread.in_handler = True
        try:
            if facts.is_plain and facts.view is not None and not types:
                return self._view(facts, args, kwargs)
            return self._handle(func, types, args, kwargs)
        except BaseException as error:
            dispatch.recover(error)
            raise
        finally:
            thread.in_handler = False

    def _meet(self, facts: OpInfo, args: Args, kwargs: Kwargs) -> None:
        """Tries any device that is new."""
        __tracebackhide__ = True
        given = (*args, *kwargs.values())
        for device in _devices(given, list(_tensors(given))):
            if device in self._ordinary or dispatch.is_faking():
                continue
            if lazy.is_opaque_device(device):
                self._opaque.add(device)
            # To allocate is not yet to use a device: an empty tensor needs no CUDA context.
            if facts.view is not None or not facts.computes_nothing:
                canaries.vet(device, self.compmode_session)
                if device not in self._opaque:
                    self._ordinary.add(device)

    def _beside_opaque(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """For an op that may make or take tensors of `compat/lazy.py`'s kind."""
        __tracebackhide__ = True
        if op is lazy.HANDS_OVER:
            return op(*args)
        session = self.compmode_session
        run = functools.partial(AtenMode.__torch_dispatch__, self, op, (), args, kwargs, is_met=True)
        is_heard = not (dispatch.thread.inside_op or state.thread.in_handler or session.skips_now())
        for device in list(self._opaque):
            if around := around_opaque_ops.get(device.type):
                heard_by = session if is_heard and self._covers(device) else None
                run = functools.partial(around, heard_by, (args, kwargs), run)
                break
        with lazy.wrapping((args, kwargs)):
            return run()

    def _is_skipped(self, facts: OpInfo, args: Args, kwargs: Kwargs) -> bool:
        """Whether the options leave a plain op out, where that is quick to tell. If so, it is counted."""
        if not args or (facts.writes and not facts.writes_only_self):
            return False
        first = args[0]
        if type(first) is list and first:
            if facts.writes:
                return False
            first = first[0]
        device = first.device if isinstance(first, torch.Tensor) else kwargs.get("device")
        written = first if facts.writes else None
        is_covered = self._is_chosen.get(device) or self._covers(device)
        return is_covered and self.compmode_session.skips_at_once(facts.name, args, kwargs, written)

    def _covers(self, device: torch.device | None) -> bool:
        is_chosen = self._is_chosen.get(device)
        if is_chosen is None and device is not None:
            is_chosen = self._is_chosen[device] = self._chosen([device]) is not None
        return bool(is_chosen)

    def _wants_view(self, base: torch.Tensor) -> bool:
        session = self.compmode_session
        if session.may_skip and session.skips_now():
            return False
        return (
            self._covers(base.device)
            and base.layout == torch.strided
            and not (base.is_nested or base.is_quantized)
        )

    def _view(self, facts: OpInfo, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        assert facts.view is not None
        if facts.family == "lift_fresh" and not (args[0].is_cpu or dispatch.shows_uploads()):
            self.compmode_session.unseen(
                "torch.tensor", "its upload cannot be seen in a hook on autograd's thread"
            )
        given = args
        if facts.writes:  # it changes the tensor's own geometry
            with dispatch.on_host():
                given = (args[0].detach(), *args[1:])
        dispatch.thread.inside_op = True
        try:
            made = views.ViewCall(facts.view, given, kwargs, facts.run(*args, **kwargs))
            with program.untraced() if program.is_traced() else _NOTHING:
                if views.is_right(*made):
                    return made.result
        finally:
            dispatch.thread.inside_op = False
        self._materialised.add(made)
        return self.compmode_session.execute(aten_calls.describe_view(made, facts.name, self._draws))

    def _compare_views_again(self, written: list[torch.Tensor]) -> None:
        __tracebackhide__ = True
        with dispatch.on_host():
            reached = list(self._materialised.reached_by(written))
        for made, place in reached:
            for tensor in (made.args[0], made.result):  # a device may well carry the write over
                self.compmode_session.shadows.touch(tensor)
            self.compmode_session.execute(aten_calls.describe_view(made, str(made.op), self._draws, place))

    def _handle(self, op: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        session = self.compmode_session
        if dispatch.is_faking():  # DTensor works out shapes so, with no values
            return op(*args, **kwargs)
        args = schemas.with_tensors(op, args) if isinstance(op, OpOverload) else args
        given = (*args, *kwargs.values())
        operands = list(_tensors(given))
        if types and any(map(_wraps_real_tensors, operands)):
            return NotImplemented  # the subclass turns this into ops on plain tensors, which come back here
        devices = _devices(given, operands)
        device = self._chosen(devices)
        if not isinstance(op, OpOverload):
            call = aten_calls.describe_higher_order(op, args, kwargs, device)
            return call.run() if device is None and operands else session.execute(call)
        if op.namespace in collectives.NAMESPACES:  # ahead of every filter: other ranks may need its inputs
            run = functools.partial(dispatch.run, op, args, kwargs)
            return collectives.handle(session, op, args, kwargs, run, device)
        if device is None and op.namespace != "aten" and goldens.for_overload(op) is not None:
            device = devices[0] if devices else torch.device("cpu")
        if device is None:
            return self._pass_over(op, args, kwargs, devices)
        facts = op_info(op)
        if not facts.computes_nothing and session.skips_step(facts.name):
            return dispatch.run_hidden(op, args, kwargs)
        if schemas.is_composite(op, device.type) and not any(
            t.is_nested or t.layout != torch.strided for t in operands
        ):
            return self._decompose(op, args, kwargs)
        if facts.computes_nothing:
            session.location.note_forward()
            if facts.view is not None and next(self._sampled_views[facts.name]) and self._wants_view(args[0]):
                return self._view(facts, args, kwargs)
            return dispatch.run_hidden(op, args, kwargs)
        if session not in state.entered.get() and state.thread.sessions:
            state.owner_among([session])  # for its note
        if device in self._opaque:
            session.remark("op by op", f"{device.type} ran each checked op by itself, so none was fused")
        run = functools.partial(dispatch.run, op, args, kwargs)
        call = aten_calls.describe(op, args, kwargs, run, device, self._draws)
        result = session.execute(call)
        if call.writes and self._materialised:
            self._compare_views_again(list(_tensors(call.writes)))
        return result

    def _chosen(self, devices: list[torch.device]) -> torch.device | None:
        chosen = self.compmode_session.options.devices
        if any(device.type == "meta" for device in devices):
            return None
        for device in devices:
            if device.type != "cpu" and ("auto" in chosen or device.type in chosen):
                return device
        on_cpu = all(device.type == "cpu" for device in devices)
        return torch.device("cpu") if on_cpu and "cpu" in chosen else None

    def _pass_over(self, op: OpOverload, args: Args, kwargs: Kwargs, devices: list[torch.device]) -> Any:
        session = self.compmode_session
        session.location.note_forward()  # a wrapped op's backward may be checked
        result = (
            dispatch.run_hidden(op, args, kwargs)
            if op.namespace == "aten"
            else dispatch.run(op, args, kwargs)
        )
        if not op_info(op).computes_nothing:
            session.on_other_device(devices[0].type if devices else "cpu")
            if len(session.shadows):
                session.pass_over((args, kwargs), written_arguments(op, args, kwargs), result)
        return result

    def _decompose(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Under `inference_mode` composites arrive whole. Opened up, they give the names of other modes."""
        __tracebackhide__ = True
        state.thread.in_handler = False
        return dispatch.run_in_steps(self, op, args, kwargs)


class ModeAmongOthers(AtenMode):
    """For a run that begins while another is open on its thread, which may be another asyncio task's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        __tracebackhide__ = True
        owner: AtenMode = self
        if not (dispatch.thread.inside_op or state.thread.in_handler):
            stack = (*dispatch.modes(), self)
            modes = {mode.compmode_session: mode for mode in stack if isinstance(mode, AtenMode)}
            owner = modes[state.owner_among(list(modes))]
        if owner is not self and isinstance(func, OpOverload):
            for tensor in _tensors(written_arguments(func, args, kwargs or {})):
                self.compmode_session.shadows.touch(tensor)
        return AtenMode.__torch_dispatch__(owner, func, types, args, kwargs)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _devices(given: Args, operands: list[torch.Tensor]) -> list[torch.device]:
    return [value for value in given if isinstance(value, torch.device)] + [t.device for t in operands]


def _wraps_real_tensors(tensor: Any) -> bool:
    if not dispatch.is_wrapper_subclass(tensor):
        return False
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return any(getattr(part, "device", None) == tensor.device for part in inner)


@functools.cache
def _hide_from_dynamo() -> None:
    """Ops reach the mode from inside compiled regions too, and Dynamo must not trace what it then calls."""
    for mode in (AtenMode, ModeAmongOthers):
        program.hide_from_dynamo(mode.__torch_dispatch__)
