"""Watches the memory that `torch.empty` gives, to notice a kernel that fills it by pointer.

An extension's kernel does not pass through the dispatcher, so its allocation is all that a run sees of it.
The new memory gets a mirror, as an op's output does. If it has changed by the time that an op reads it or the
run ends, and no op wrote it, then some kernel did. A program that only reads uninitialised memory is fine.
"""

from __future__ import annotations

import functools
import sys
import weakref
from traceback import walk_stack
from typing import Any

import torch

from compmode.adapters import torch_tensors
from compmode.capture import values
from compmode.capture.entry import Unread
from compmode.capture.shadows import Shadows
from compmode.checks.captured import CLEAN
from compmode.compat import storage
from compmode.core import tensors

_MOST_WATCHED = 1 << 16  # elements, from the start: reading all of a large cache would commit its pages
_GO_BETWEENS = ("compmode.", "torch._ops", "torch.utils._device")  # they pass on others' calls
_MARK = 0x55  # as the bits of a float, next to zero
_deterministic: Any = torch.utils.deterministic


def watch(tensor: torch.Tensor, op: str, module: str, shadows: Shadows) -> None:
    """Call it on the host."""
    if tensor.is_cpu and _is_pytorchs_own():
        return
    memory, dtype = storage.of(tensor), tensor.dtype
    start = _start_of(weakref.ref(memory), dtype)
    assert start is not None
    # An allocator reuses blocks, so this one may hold the very values that the kernel is about to write
    # again. A mark in the first element makes sure of a change. PyTorch's deterministic mode fills it itself.
    if not (torch.are_deterministic_algorithms_enabled() and _deterministic.fill_uninitialized_memory):
        mark = torch.empty(1, dtype=dtype)
        tensors.bits(mark).fill_(_MARK)
        values.TORCH.write(start[:1], mark)
    value = values.read("its result", start, values.TORCH)
    shadows.store(value, None, CLEAN, op, 0)
    if entry := shadows.find(values.storage_of(tensor)):
        later = functools.partial(_start_of, weakref.ref(memory), dtype)
        entry.is_blank, entry.unread = True, Unread(op, module, later)


def _is_pytorchs_own() -> bool:
    """Whether PyTorch's code or TorchScript asked for it, and not the program.

    Their C++ code fills in small tables on the host, such as the lengths of packed sequences.
    """
    for frame, _ in walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module == "compmode.frontends.bypasses":  # it has called TorchScript
            return True
        if not module.startswith(_GO_BETWEENS):
            return module.startswith("torch.")
    return True  # no Python code has called it, as on one of Gloo's threads


def _start_of(memory: weakref.ref[torch.UntypedStorage], dtype: torch.dtype) -> torch.Tensor | None:
    alive = memory()
    return None if alive is None else torch_tensors.over(alive, dtype)[:_MOST_WATCHED]
