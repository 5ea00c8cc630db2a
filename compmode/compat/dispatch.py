"""PyTorch's dispatcher: its stacks of modes, its keys, and how to step outside them."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from compmode.compat import private, schemas, self_test
from compmode.compat.pytree import tree_leaves
from compmode.compat.schemas import OpOverload

T = TypeVar("T")

# These are C functions, so that no interrupt can land inside one.
push_mode = private("torch._C._push_on_torch_dispatch_stack")
pop_mode = functools.partial(private("torch._C._pop_torch_dispatch_stack"), None)
mode_count = private("torch._C._len_torch_dispatch_stack")
_mode_at = private("torch._C._get_dispatch_stack_at")
_push_function = private("torch._C._push_on_torch_function_stack")
_pop_function = private("torch._C._pop_torch_function_stack")
_function_count = private("torch._C._len_torch_function_stack")
_function_at = private("torch._C._get_function_stack_at")
_with_keys = private("torch._C._ForceDispatchKeyGuard")
_inference_mode = private("torch._C._InferenceMode")
_included = private("torch._C._dispatch_tls_local_include_set")
_excluded = private("torch._C._dispatch_tls_local_exclude_set")
_set_grad_enabled = private("torch._C._set_grad_enabled")
_set_forward_ad_enabled = private("torch._C._set_fwd_grad_enabled")
_forward_ad: Any = torch.autograd.forward_ad
_infra_mode = private("torch._C._get_dispatch_mode")
# What `enable_reentrant_dispatch` wraps. Unlike that, an interrupt cannot leave it on.
_as_on_entry = private("torch._C._RestorePythonTLSSnapshot")
_key_name = private("torch._C._dispatch_key_for_device")
_keys_of = private("torch._C._dispatch_keys")
_BELOW_MODES = private("torch._C._dispatch_keyset_full_after")(DispatchKey.Python)
_are_functions_off = private("torch._C._is_torch_function_all_disabled")
_apply = private("torch._C.TensorBase.apply_")
_FAKE = private("torch._C._TorchDispatchModeKey.FAKE")

unwatched = private("torch._C._DisableTorchDispatch")  # a context in which no mode sees an op
no_torch_function = private("torch._C.DisableTorchFunction")
no_subclass_function = private("torch._C.DisableTorchFunctionSubclass")
with_torch_function = private("torch._C._EnableTorchFunction")
has_torch_function = private("torch._C._has_torch_function")
no_autocast = private("torch._C._DisableAutocast")
# `torch.tensor` uploads out of a mode's sight, unless told to make a host tensor first. It is per thread.
show_uploads = private("torch._C._set_only_lift_cpu_tensors")
shows_uploads = private("torch._C._only_lift_cpu_tensors")
# PyTorch switches these off while a mode's handler runs, though kernels rely on them for their inner ops.
LAZY_VIEW_KEYS = DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor
exclude_key = private("torch._C._dispatch_tls_set_dispatch_key_excluded")


class _Thread(threading.local):
    inside_op = False  # only the outermost op is compared
    is_silent = False  # it is doing compmode's own work, whose warnings are not the program's

    def __init__(self) -> None:
        # `catch_warnings` would silence every thread. So this filter has, in place of a pattern, an object
        # that matches any message while this thread is silent.
        pattern = types.SimpleNamespace(match=functools.partial(getattr, self, "is_silent"))
        self.warning_filter = ("ignore", pattern, Warning, None, 0)


thread = _Thread()
_warnings: Any = warnings


def _silence() -> None:
    if not thread.is_silent:
        thread.is_silent = True
        _warnings.filters.insert(0, thread.warning_filter)


def _end_silence() -> None:
    if thread.warning_filter in _warnings.filters:
        _warnings.filters.remove(thread.warning_filter)
    thread.is_silent = False


@contextlib.contextmanager
def apart_from_any_run() -> Iterator[None]:
    """A run neither checks the ops in here one by one, nor refuses a compiled region."""
    before, thread.inside_op = thread.inside_op, True
    try:
        yield
    finally:
        thread.inside_op = before


def modes() -> list[Any]:
    """This thread's dispatch modes, the outermost first."""
    return list(map(_mode_at, range(mode_count())))


def restack(wanted: Sequence[Any]) -> None:
    for _held in reversed(modes()):  # in torch 2.9, to pop a mode's last reference is a use after free
        pop_mode()
    for mode in wanted:
        push_mode(mode)


def has_only_runs() -> bool:
    """From a mode's handler: whether no mode of the program's own lies beneath, and expects the op whole."""
    return all(hasattr(mode, "compmode_session") for mode in modes())


def is_faking() -> bool:
    return _infra_mode(_FAKE) is not None


def key_set(*keys: DispatchKey) -> DispatchKeySet:
    found = DispatchKeySet(DispatchKey.Undefined)
    for key in keys:
        found = found | DispatchKeySet(key)
    return found


def is_plain_cpu(tensor: torch.Tensor) -> bool:
    """Whether it is dense and on the CPU, with none of the keys of a conjugate, a wrapper or the like."""
    return bool(_keys_of(tensor).raw_repr() in _plain_cpu_keys())


@functools.cache
def _plain_cpu_keys() -> tuple[int, ...]:
    found = []
    for is_inference in (False, True):
        with on_host(), torch.inference_mode(is_inference):
            found.append(_keys_of(torch.empty(0, device="cpu")).raw_repr())
    return tuple(found)


def keys_of_device(device: torch.device) -> DispatchKeySet:
    """For `redispatch` straight to the device's kernel."""
    return key_set(getattr(DispatchKey, _key_name(device.type)))


@contextlib.contextmanager
def no_mkldnn() -> Iterator[None]:
    """Unlike `torch.backends.mkldnn.flags`, it touches no other flag."""
    was_enabled, enable = torch.backends.mkldnn.enabled, private("torch._C:_set_mkldnn_enabled")
    enable(False)
    try:
        yield
    finally:
        enable(was_enabled)


_AUTOCAST = {name: key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast")}
_SWITCH_THEMSELVES_OFF = {**_AUTOCAST, "ADInplaceOrView": DispatchKey.ADInplaceOrView}
AUTOCAST_KEYS = key_set(*_AUTOCAST.values())
_USUAL_KEYS = key_set(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView)


class on_host:
    """Plain eager PyTorch with no warnings, whatever modes, autocast or inference state the model has."""

    __slots__ = ("_functions", "_inference", "_keys", "_saved", "_was_silent")

    def __enter__(self) -> None:
        dispatch_depth, function_depth = mode_count(), _function_count()
        self._inference: Any = None
        self._functions = with_torch_function() if _are_functions_off() else None  # goldens need them
        self._was_silent = thread.is_silent
        self._keys = _with_keys(_USUAL_KEYS, AUTOCAST_KEYS)
        # All is noted before anything changes, so that `__exit__` can undo an entry that is cut short.
        self._saved: tuple[bool, Sequence[Any], Sequence[Any]] | None = (
            thread.inside_op,
            list(map(_mode_at, range(dispatch_depth))) if dispatch_depth else (),
            list(map(_function_at, range(function_depth))) if function_depth else (),
        )
        try:
            if dispatch_depth or function_depth:
                _pop_all_modes()
            thread.inside_op = True
            _silence()
            self._inference = _inference_mode(False)  # it takes effect as it is made
            self._inference.__enter__()
            self._keys.__enter__()
            if self._functions is not None:
                self._functions.__enter__()
            _set_grad_enabled(False)  # the inference guard restores both
            _set_forward_ad_enabled(_forward_ad._current_level < 0)  # the program's tangents are not ours
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            recover(error)
        if self._saved is None:
            return
        if self._functions is not None:
            self._functions.__exit__(None, None, None)
        self._keys.__exit__(None, None, None)
        if self._inference is not None:
            self._inference.__exit__(None, None, None)
        thread.inside_op, dispatch_modes, function_modes = self._saved
        if mode_count() or _function_count():  # left on by an error
            _pop_all_modes()
        for mode in function_modes:
            _push_function(mode)
        for mode in dispatch_modes:
            push_mode(mode)
        if not self._was_silent:
            _end_silence()
        self._saved = None


def quietly(work: Callable[..., T], *args: Any) -> T:
    """On the host: gives `work(*args)`, and keeps the warnings of PyTorch's C++ code from the program.

    Those of a `torch.ops` call wait until the innermost of PyTorch's Python functions returns, which would be
    the program's own call. So the work runs inside another such function, one that calls back into Python.
    """
    __tracebackhide__ = True
    results: list[T] = []

    def call_back(element: int) -> int:
        __tracebackhide__ = True
        results.append(work(*args))
        return element

    _apply(_scratch(), call_back)
    return results.pop()


@functools.cache
def _scratch() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int8, device="cpu")


def _pop_all_modes() -> None:
    while mode_count():
        pop_mode()
    while _function_count():
        _pop_function()


def recover(error: BaseException) -> None:
    """Finishes the exits from the host that this error cut short. It is for whoever catches it first.

    An interrupt can land on the first instruction of an `__exit__`, where that cannot catch it by itself.
    """
    code = on_host.__exit__.__code__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
    for frame in reversed(frames):
        frame.f_locals["self"].__exit__(None, None, None)


class HostMode(TorchDispatchMode):
    """A mode that Dynamo does not wrap, as that costs as much as a small op, unless `is_compiled_under`."""

    is_compiled_under = False

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return cls.is_compiled_under

    # The base class also sets process-wide flags, which would change how other threads compile.
    def __enter__(self) -> Any:
        push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        pop_mode()


_LAZY_VIEWS = key_set(*LAZY_VIEW_KEYS)
_MODE_ENTRY = key_set(DispatchKey.PythonTLSSnapshot)
_COUNTS_WRITES = key_set(DispatchKey.ADInplaceOrView)
_AUTOGRAD = _COUNTS_WRITES | key_set(
    DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.AutogradNestedTensor
)
_FUNCTIONALIZE = key_set(DispatchKey.Functionalize)  # it stays as the handler has it: see `lazy`
_TRANSFORM = DispatchKey.FuncTorchDynamicLayerFrontMode


def plain_keys(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """From a mode's handler: a context in which the op runs as it would have with no mode.

    PyTorch switches off every dispatch key above the mode for the handler, and so also for the ops that this
    one calls. Those keys that such inner ops need are put back as the program had them. Autograd never is:
    it has either dealt with this op already, or was off.
    """
    excluded = _excluded() - _LAZY_VIEWS
    if op.namespace != "aten":
        needed = AUTOCAST_KEYS
    elif op.__name__.startswith("_foreach"):  # it leaves it to its inner ops to count their writes
        needed = _COUNTS_WRITES
    elif schemas.may_be_composite(op) and _comes_from_the_program(op, args, kwargs):
        needed = AUTOCAST_KEYS | _COUNTS_WRITES
    else:
        return _with_keys(_included(), excluded)
    with _as_on_entry():
        were_on = needed - _excluded()
    if were_on.raw_repr():
        excluded -= were_on - _keys_already_applied(op)
    return _with_keys(_included(), excluded)


def _comes_from_the_program(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether a composite op has arrived whole because of inference mode.

    If not, it has a kernel of its own for these tensors, or some kernel below autograd has called it.
    """
    with no_torch_function():
        given = [x.is_inference() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_inference = torch.is_inference_mode_enabled() or all(given)
    return is_inference and schemas.is_composite(op, device_of(args, kwargs).type)


def device_of(args: Any, kwargs: Any) -> torch.device:
    """The device whose kernel runs a call: that of any argument that is not on the CPU."""
    with no_torch_function():
        devices = [x.device if isinstance(x, torch.Tensor) else x for x in tree_leaves((args, kwargs))]
    return next((d for d in devices if isinstance(d, torch.device) and d.type != "cpu"), torch.device("cpu"))


def run(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """From a mode's handler, as it would have run with no mode."""
    __tracebackhide__ = True
    with plain_keys(op, args, kwargs):
        return op(*args, **kwargs)


@schemas.cached_for_aten
def _keys_already_applied(op: OpOverload) -> Any:
    """The keys above the mode at which this op has a kernel, which has run and switched its key off."""
    return key_set(*(key for name, key in _SWITCH_THEMSELVES_OFF.items() if schemas.has_kernel(op, name)))


def kernel_call(op: OpOverload, args: Any, kwargs: Any) -> Callable[..., Any]:
    """From a mode's handler, under `plain_keys`: a function that runs the op's kernel, past any other mode.

    If it is given that mode, the mode sees the ops inside the kernel. Since the op is not dispatched again,
    a custom op's body can have autograd and `torch.func` as a plain run leaves them for it.
    """
    device, included, excluded = device_of(args, kwargs), _included(), _excluded() - _MODE_ENTRY
    if schemas.is_composite(op, device.type):
        kernel = schemas.kernel(op, "CompositeImplicitAutograd")
    else:
        tensors = (x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        keys = key_set(DispatchKey.BackendSelect) if schemas.has_kernel(op, "BackendSelect") else key_set()
        keys = functools.reduce(operator.or_, map(_keys_of, tensors), keys)
        kernel = functools.partial(op.redispatch, keys & _BELOW_MODES)
        with _as_on_entry():
            is_transformed, on_entry = _included().has(_TRANSFORM), _excluded()
        if not is_transformed:  # under a transform, the keys on entry are those of its outermost level
            excluded = on_entry | (excluded & _FUNCTIONALIZE) | _keys_already_applied(op)
            if any(schemas.has_kernel(op, key) for key in ("Autograd", f"Autograd{_key_name(device.type)}")):
                excluded |= _AUTOGRAD

    def run_kernel(mode: TorchDispatchMode | None = None) -> Any:
        __tracebackhide__ = True
        # Inside `_as_on_entry`, each inner op takes a snapshot of its own, and does not inherit this op's.
        with _as_on_entry(), _with_keys(included, excluded):
            if mode is None:
                return kernel(*args, **kwargs)
            try:  # with no Python function to enter, an interrupt cannot come between the push and the pop
                push_mode(mode)
                return kernel(*args, **kwargs)
            finally:
                pop_mode()

    return run_kernel


@contextlib.contextmanager
def without_runs() -> Iterator[None]:
    """Takes the runs' modes off this thread for a while, for what PyTorch cannot do under any mode."""
    stack, showed_uploads = modes(), shows_uploads()
    try:
        restack([mode for mode in stack if not hasattr(mode, "compmode_session")])
        show_uploads(False)
        with apart_from_any_run():
            yield
    finally:
        restack(stack)
        show_uploads(showed_uploads)


@self_test
def modes_see_ops_except_on_the_host() -> bool:
    seen = []

    class Noting(HostMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(schemas.family(func))
            return run(func, args, kwargs or {})

    with on_host():
        one = torch.ones(1, device="cpu")
        with Noting():
            with on_host():
                one.exp()
            return one.neg().tolist() == [-1] and seen == ["neg"]
