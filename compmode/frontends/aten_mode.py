"""The dispatch mode through which a run sees PyTorch's ops."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from compmode.adapters.torch_tensors import is_plain, is_strided, shows_storage
from compmode.capture import allocations, damage
from compmode.capture.call import Once
from compmode.checks.captured import Args, Kwargs
from compmode.compat import dispatch, lazy, program, schemas, storage
from compmode.compat.dispatch import HostMode
from compmode.compat.schemas import OpOverload
from compmode.core import memory
from compmode.frontends import aten_calls, canaries, collectives, custom_ops, goldens, repeats, views
from compmode.frontends.failsafe import guarded
from compmode.ops.info import OpInfo, known_ops, op_info, written_arguments
from compmode.session import state
from compmode.session.session import Session

_CONJUGATE, _NEGATIVE, _ZERO = dispatch.LAZY_VIEW_KEYS
_exclude = dispatch.exclude_key
_is_grad_enabled = torch.is_grad_enabled
_Tensor = torch.Tensor
_NOTHING = contextlib.nullcontext()
_has_function = dispatch.has_torch_function
_NUMBERS = schemas.NUMBERS
_CPU = torch.device("cpu")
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
        self.compmode_session.shadows.writers.watched_threads.add(threading.get_ident())
        stack = dispatch.modes()
        place = next((place for place, mode in enumerate(stack) if type(mode) in device_modes), len(stack))
        dispatch.restack([*stack[:place], self, *stack[place:]])
        dispatch.show_uploads(True)

    def pop(self) -> None:
        """Takes this mode off the stack even if one that was entered later is still on it."""
        others = [mode for mode in dispatch.modes() if mode is not self]
        dispatch.restack(others)
        dispatch.show_uploads(any(isinstance(mode, AtenMode) for mode in others))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        thread, op_state, session = state.thread, dispatch.thread, self.compmode_session
        kwargs = kwargs or {}
        was_inside, was_in_handler = op_state.inside_op, thread.in_handler
        just_runs, is_due, keys = False, False, _NOTHING
        # This first look is a short cut for calls that need no check, written for speed. It runs nothing, so
        # if it fails, the call simply takes the long way, which is guarded.
        try:
            facts = known_ops.get(id(func)) or op_info(func)
            for place in facts.strictly_tensors:
                if place < len(args) and type(args[place]) in _NUMBERS:
                    args = schemas.with_tensors(func, args)
            first = args[0] if args else None
            has_function = _has_function(args)
            if type(first) is list and first:
                first, has_function = first[0], has_function or _has_function(first)
            if not (types or has_function or self._opaque or around_opaque_ops) and facts.is_plain:
                device = (kwargs and kwargs.get("device")) or (
                    first.device if isinstance(first, _Tensor) else None
                )
                if device not in self._ordinary:
                    pass
                elif was_inside or was_in_handler:
                    just_runs = not facts.writes
                elif facts.computes_nothing:
                    just_runs = (
                        (facts.view is None and not facts.allocates)
                        or session.location.period == session.skipped_period
                        or not (next(self._sampled_views[facts.name]) and self._watches(device))
                    )
                    is_due = not just_runs
                    if _is_grad_enabled():
                        session.location.note_forward(not session.may_skip)
                else:
                    just_runs = session.may_skip and self._is_skipped(facts, args, kwargs)
            if not (just_runs or is_due) and isinstance(func, OpOverload):
                keys = dispatch.plain_keys(func, args, kwargs)
        except Exception:
            just_runs = False
        if just_runs:
            if not facts.computes_nothing:  # as `plain_keys` would; PyTorch puts the keys back itself
                _exclude(_CONJUGATE, False)
                _exclude(_NEGATIVE, False)
                _exclude(_ZERO, False)
            op_state.inside_op = True
            try:
                return facts.run(*args, **kwargs)
            except Exception as error:
                if not self._made_room(error, func):
                    raise
            finally:
                op_state.inside_op = was_inside
            return func(*args, **kwargs)
        op, is_hidden = Once(func, *args, **kwargs), was_inside or was_in_handler
        # To call an ATen op again from Python would show it to `__torch_function__` a second time.
        functions = (
            _NOTHING if types or getattr(func, "namespace", "") != "aten" else dispatch.no_torch_function()
        )
        try:
            thread.in_handler = True
            with keys, functions:
                return guarded(func, op, self._watch, op, types, is_hidden, is_due, session=session)
        except Exception as error:
            if not self._made_room(error, func):
                raise
        finally:
            thread.in_handler = was_in_handler
        with keys:
            return guarded(func, op := Once(func, *args, **kwargs), _lacked_memory, session=session)

    def _made_room(self, error: Exception, func: Any) -> bool:
        """Whether the op failed for want of memory that this run has now freed, and can be started again."""
        session = self.compmode_session
        return bool(guarded(func, None, _gives_way, session, error, func, session=session))

    def _watch(self, op: Once, types: Any, is_hidden: bool, is_due: bool) -> Any:
        """The long way. A view or an allocation that `is_due` has been chosen for a check already."""
        __tracebackhide__ = True
        facts = op_info(op.func)
        if self.compmode_session not in state.live:  # a thread that was started in the run has outlived it
            return op()
        if is_due:
            return self._without_values(op, facts)
        self._meet(facts, op.args, op.keywords)
        if custom_ops.is_custom(facts.op) and custom_ops.can_open(op):
            op.instead = dispatch.kernel_call(facts.op, op.args, op.keywords)
        handle = self._inside_another if is_hidden else self._handle
        run = functools.partial(handle, op, facts, types)
        return self._beside_opaque(op, run, is_hidden) if self._opaque and not types else run()

    def _inside_another(self, op: Once, facts: OpInfo, types: Any) -> Any:
        """Only the outermost op is compared, but the run must know of what the ops inside it write."""
        __tracebackhide__ = True
        session, func = self.compmode_session, facts.op
        if not isinstance(func, OpOverload):
            return op()
        if schemas.is_collective(func):
            return collectives.handle(session, op, None)
        for tensor in _tensors(written_arguments(func, op.args, op.keywords)):
            damage.note_inner_write(tensor, session.shadows)
        return _hidden(op) if facts.is_plain else op()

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

    def _beside_opaque(self, op: Once, run: Callable[[], Any], is_hidden: bool) -> Any:
        """For an op that may make or take tensors of `compat/lazy.py`'s kind."""
        __tracebackhide__ = True
        if op.func is lazy.HANDS_OVER:
            return op()
        session, arguments = self.compmode_session, (op.args, op.keywords)
        is_heard = not (is_hidden or session.skips_now())
        for device in list(self._opaque):
            if around := around_opaque_ops.get(device.type):
                heard_by = session if is_heard and self._covers(device) else None
                run = functools.partial(around, heard_by, arguments, run)
                break
        with lazy.wrapping(arguments):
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

    def _watches(self, device: torch.device | None) -> bool:
        session = self.compmode_session
        return not (session.may_skip and session.skips_now()) and self._covers(device or _CPU)

    def _without_values(self, op: Once, facts: OpInfo) -> Any:
        """A view or an allocation."""
        __tracebackhide__ = True
        if not facts.allocates:
            return self._view(op, facts) if is_strided(op.args[0]) else _hidden(op)
        resized = op.args[0] if facts.writes else None
        is_new = resized is None or (_has_memory(resized) and not storage.of(resized).nbytes())
        session, result = self.compmode_session, _hidden(op)
        with session.lock, dispatch.on_host():
            if is_new and _has_memory(result) and result.numel():
                allocations.watch(result, facts.name, session.location.site().module, session.shadows)
        return result

    def _view(self, op: Once, facts: OpInfo) -> Any:
        __tracebackhide__ = True
        assert facts.view is not None
        given = op.args
        if facts.family == "lift_fresh" and not (given[0].is_cpu or dispatch.shows_uploads()):
            self.compmode_session.unseen(
                "torch.tensor", "its upload cannot be seen in a hook on autograd's thread"
            )
        if facts.writes:  # it changes the tensor's own geometry
            with dispatch.on_host():
                given = (given[0].detach(), *given[1:])
        dispatch.thread.inside_op = True
        try:
            made = views.ViewCall(facts.view, given, op.keywords, op())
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

    def _handle(self, op: Once, facts: OpInfo, types: Any) -> Any:
        __tracebackhide__ = True
        session, func, args, kwargs = self.compmode_session, facts.op, op.args, op.keywords
        if dispatch.is_faking():  # DTensor works out shapes so, with no values
            return op()
        given = (*args, *kwargs.values())
        operands = list(_tensors(given))
        if types and any(map(_wraps_real_tensors, operands)) and dispatch.has_only_runs():
            return NotImplemented  # the subclass turns this into ops on plain tensors, which come back here
        devices = _devices(given, operands)
        device = self._chosen(devices)
        if not isinstance(func, OpOverload):
            call = aten_calls.describe_higher_order(func, args, kwargs, op, device)
            return op() if device is None and operands else session.execute(call)
        if schemas.is_collective(func):  # ahead of every filter: other ranks may need its inputs
            return collectives.handle(session, op, device)
        if device is None and func.namespace != "aten" and goldens.for_overload(func) is not None:
            device = devices[0] if devices else _CPU
        if device is None:
            return self._pass_over(op, facts, devices)
        if not facts.computes_nothing and session.skips_step(facts.name):
            return _hidden(op)
        if (
            schemas.is_composite(func, device.type)
            and all(map(is_strided, operands))
            and dispatch.has_only_runs()
        ):
            # Under `inference_mode` composites arrive whole. Opened up, they give the names of other modes.
            return custom_ops.opened(self, op)
        if facts.computes_nothing:
            session.location.note_forward()
            is_due = (facts.view is not None or facts.allocates) and next(self._sampled_views[facts.name])
            return self._without_values(op, facts) if is_due and self._watches(device) else _hidden(op)
        if session not in state.entered.get() and state.thread.sessions:
            state.owner_among([session])  # for its note
        if device in self._opaque:
            session.remark("op by op", f"{device.type} ran each checked op by itself, so none was fused")
        call = aten_calls.describe(func, args, kwargs, op, device, self._draws)
        result = (
            custom_ops.execute(self, op, call) if custom_ops.lacks_golden(func) else session.execute(call)
        )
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

    def _pass_over(self, op: Once, facts: OpInfo, devices: list[torch.device]) -> Any:
        """For an op on a device that was not chosen."""
        __tracebackhide__ = True
        session, func = self.compmode_session, facts.op
        session.location.note_forward()  # a wrapped op's backward may be checked
        if func.namespace == "aten":
            result = _hidden(op)
        elif custom_ops.lacks_golden(func) and custom_ops.can_open(op):  # it may go to a chosen device inside
            result = custom_ops.opened(self, op)
        else:
            result = op()
        if not facts.computes_nothing:
            session.on_other_device(devices[0].type if devices else "cpu")
            if len(session.shadows):
                writes = written_arguments(func, op.args, op.keywords)
                session.pass_over((op.args, op.keywords), writes, result)
        return result


class ModeAmongOthers(AtenMode):
    """For a run that begins while another is open on its thread, which may be another asyncio task's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        owner = guarded(func, None, self._owner, func, args, kwargs or {}, session=self.compmode_session)
        return AtenMode.__torch_dispatch__(owner or self, func, types, args, kwargs)

    def _owner(self, func: Any, args: Args, kwargs: Kwargs) -> AtenMode:
        if dispatch.thread.inside_op or state.thread.in_handler:
            return self
        stack = [mode for mode in (*dispatch.modes(), self) if isinstance(mode, AtenMode)]
        modes = {mode.compmode_session: mode for mode in stack if mode.compmode_session in state.live}
        owner = modes[state.owner_among(list(modes))] if modes else self
        if owner is not self and isinstance(func, OpOverload):
            for tensor in _tensors(written_arguments(func, args, kwargs)):
                self.compmode_session.shadows.touch(tensor)
        return owner


def _hidden(op: Once) -> Any:
    """Runs it as one op, with no look at what its kernel calls."""
    __tracebackhide__ = True
    before, dispatch.thread.inside_op = dispatch.thread.inside_op, True
    try:
        return op()
    finally:
        dispatch.thread.inside_op = before


def _gives_way(session: Session, error: Exception, func: Any) -> bool:
    """An op that could not allocate its result has done nothing yet, unless it writes or draws."""
    facts = op_info(func)
    can_start_again = (
        facts.is_plain and not facts.writes and torch.Tag.nondeterministic_seeded not in func.tags
    )
    # Copies on the host take none of an accelerator's memory.
    is_apart = isinstance(error, torch.OutOfMemoryError) and session.shadows.placement.device.type == "cpu"
    return memory.ran_out(error) and not is_apart and session.give_way() and can_start_again


def _lacked_memory() -> NoReturn:
    raise MemoryError("the program needed the memory")


def _has_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_strided(value) and shows_storage(value)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _devices(given: Args, operands: list[torch.Tensor]) -> list[torch.device]:
    return [value for value in given if isinstance(value, torch.device)] + [t.device for t in operands]


def _wraps_real_tensors(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that holds tensors on its own device, unlike one that is a device itself."""
    if is_plain(tensor):
        return False
    held = gc.get_referents(tensor)  # its slots and its dict
    held += [value for table in held if type(table) is dict for value in table.values()]
    return any(part.device == tensor.device for part in _tensors(held))


@functools.cache
def _hide_from_dynamo() -> None:
    """Ops reach the mode from inside compiled regions too, and Dynamo must not trace what it then calls."""
    for mode in (AtenMode, ModeAmongOthers):
        program.hide_from_dynamo(mode.__torch_dispatch__)
