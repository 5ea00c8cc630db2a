"""Keeps a golden away from the random state, and off the device, whose kernels are under test."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from compmode.adapters.torch_tensors import TorchAdapter
from compmode.checks.captured import Args, Context, Kwargs
from compmode.compat import dispatch, generators, program, schemas
from compmode.compat.dispatch import HostMode
from compmode.compat.generators import NUMPY, PYTHON
from compmode.compat.pytree import tree_leaves, tree_map_only
from compmode.compat.schemas import OpOverload
from compmode.core import tensors, tree
from compmode.judge.case import NoVerdict
from compmode.ops import sub_ops

Golden = Callable[[Args, Kwargs], Any]
Saved = tuple[torch.Tensor, tuple[bytes, Any], tuple[bytes, Any], Any, int]

_TORCH = TorchAdapter()
_torch = torch.default_generator
_goldens_draw = False  # from torch: then they may seed it too, and `torch.manual_seed` seeds every device


def guarded(golden: Golden, is_opaque: bool = False) -> Callable[..., Any]:
    """The golden of a variant, which leaves the random generators as they were."""
    is_first = True

    def plain(args: Args, kwargs: Kwargs, context: Context | None = None) -> Any:
        nonlocal is_first
        saved, is_first = save_generators(with_devices=is_first), False
        try:
            result = golden(args, kwargs)
        finally:
            drew = restore_generators(saved, golden, args, kwargs, is_opaque)
        if drew:
            raise NoVerdict("its golden draws random numbers")
        return result

    return plain


def save_generators(with_devices: bool = False) -> Saved:
    devices = generators.device_states() if with_devices or _goldens_draw else ()
    return _torch.get_state(), NUMPY.save(), PYTHON.save(), devices, len(generators.threads)


def restore_generators(
    saved: Saved, golden: Golden, args: Args, kwargs: Kwargs, is_opaque: bool = False
) -> bool:
    """Undoes the draws that the golden has just made, but not those that other threads made meanwhile.

    Returns whether it made any that the judge cannot notice. That sees torch's, unless the golden is opaque.
    """
    global _goldens_draw
    torch_state, (numpy_bytes, numpy_state), (python_bytes, python_state), devices, threads = saved
    torch_moved = not tensors.same_bytes(torch_state, _torch.get_state())
    numpy_moved, python_moved = NUMPY.fingerprint() != numpy_bytes, PYTHON.fingerprint() != python_bytes
    if not (torch_moved or numpy_moved or python_moved):
        return False
    if max(threads, len(generators.threads)) > 1:
        with generators.numpy_to_ourselves(numpy_state) if numpy_moved else contextlib.nullcontext():
            if (own := _draws_again(golden, args, kwargs)) is not None:
                torch_moved, python_moved = own
                numpy_moved = numpy_moved and NUMPY.fingerprint() != numpy_bytes
    if torch_moved:
        _goldens_draw = True
        _torch.set_state(torch_state)
        for module, index, device_state in devices:
            module.set_rng_state(device_state, index)
    if python_moved:
        PYTHON.put((*python_state[:-1], None))  # the bytes do not show whether a spare normal value was used
    drew = numpy_moved and _differs(numpy_state, NUMPY.get())
    if numpy_moved:
        NUMPY.put(numpy_state)
    return bool(drew or python_moved or (torch_moved and is_opaque))


class _Watch(HostMode):
    """Sees the draws of its own thread only."""

    torch_drew = python_drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or schemas.draws_random(func, args, kwargs):  # a custom op may hide it
            before = _torch.get_state()
            result = func(*args, **kwargs)
            self.torch_drew |= not tensors.same_bytes(before, _torch.get_state())
            return result
        return func(*args, **kwargs)

    def profile(self, frame: object, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            self.python_drew |= owner is generators.python
            self.torch_drew |= owner is _torch and function.__name__ in ("manual_seed", "seed")


def _draws_again(golden: Golden, args: Args, kwargs: Kwargs) -> tuple[bool, bool] | None:
    """Runs the golden once more: whether it draws from torch, and from Python. None if that cannot tell."""
    watch, can_profile, before = _Watch(), sys.getprofile() is None, PYTHON.fingerprint()
    threw_before = sys.exc_info()[1] is not None
    with dispatch.on_host():
        try:
            args, kwargs = tree.replace((args, kwargs), torch.is_tensor, _cloned)
            if can_profile:
                sys.setprofile(watch.profile)
            with watch:
                golden(args, kwargs)
        except Exception:
            if not threw_before:
                return None
        finally:
            if can_profile:
                sys.setprofile(None)
    return watch.torch_drew, watch.python_drew if can_profile else PYTHON.fingerprint() != before


def _cloned(_: object, leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _differs(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() != second.keys() or any(_differs(first[key], second[key]) for key in first)
    return not np.array_equal(first, second)


def _is_on_device(value: Any) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type not in ("cpu", "meta")


def _downloaded(tensor: torch.Tensor) -> torch.Tensor:
    return _TORCH.to_host(tensor) if _is_on_device(tensor) else tensor


class _Guard(HostMode):
    """Downloads the device tensors that a golden reads, such as its `self`'s weights, and refuses more."""

    supports_higher_order_operators = True
    device = ""  # that it tried to work on
    has_read = False
    is_compiled_under = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled golden would stay eager, also where the program calls it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A composite such as `to` may give a view, but may as well copy.
        if not isinstance(func, OpOverload) or (func.is_view and not schemas.is_composite(func, "cpu")):
            return func(*args, **kwargs)
        if any(map(_is_on_device, tree_leaves((args, kwargs)))):
            named = schemas.bind(func, args, kwargs)
            targets = tree_leaves([named.get("device"), *(named[name] for name in schemas.written(func))])
            for target in filter(_is_on_device, targets):
                self.device = getattr(target, "device", target).type
                raise NoVerdict(self.device)
            self.has_read = True
            args, kwargs = tree_map_only(torch.Tensor, _downloaded, (args, kwargs))
        kernel = None if func.namespace in ("aten", "prims") else sub_ops.own_kernel(func)
        if kernel is None:
            return func(*args, **kwargs)
        with self:  # a custom op's CPU kernel may upload, too
            return kernel(*args, **kwargs)


class HostOnly:
    """A golden under that guard."""

    def __init__(self, golden: Golden) -> None:
        self._golden = golden
        self._reads_device = False

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        above: list[Any] = dispatch.modes()
        if not self._reads_device and any(isinstance(mode, sub_ops.SubOpMode) for mode in above):
            return self._golden(args, kwargs)  # a rerun of what has just kept to the host
        guard = _Guard()
        try:
            dispatch.restack([guard, *above])  # beneath the judge's modes, which must see custom ops whole
            return self._golden(args, kwargs)
        finally:
            dispatch.restack(above)
            self._reads_device |= guard.has_read
            if guard.device:  # whether or not the golden caught the refusal
                raise NoVerdict(
                    f"its golden works on the device ({guard.device}), which would be compared with itself"
                )

    def quickly(self, args: Args, kwargs: Kwargs) -> Any:
        """For a call like one that kept to the host: unguarded, where there is no accelerator to go to."""
        if not self._reads_device and program.accelerator() is None:
            return self._golden(args, kwargs)
        with dispatch.on_host():  # a plan's lighter way to the host hides every op from modes
            return self(args, kwargs)
