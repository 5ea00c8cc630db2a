"""Who else could have written a tensor. A kernel is blamed for corruption only if nobody could."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import threading
from pathlib import Path

import torch

from compmode.compat import processes, program

# These libraries can keep a pointer to a CUDA tensor, and may have taken it before the run.
_CUDA_LIBRARIES = ("cupy", "jax", "numba", "pycuda", "taichi", "warp")
# With either of these, an extension gets at a tensor's memory and calls no Python method for it.
_DIRECT_ACCESS = (b"torch_python", b"exchange_api__")
_NO_OPS = ("tqdm.", "multiprocessing.queues")  # their threads wake now and then, but compute nothing


def may_run_ops(thread: threading.Thread) -> bool:
    return not (program.is_foreign_thread(thread) or program.home_of(thread).startswith(_NO_OPS))


class Writers:
    """Each method gives the words for a writer that cannot be ruled out, or "" if there is none."""

    def __init__(self) -> None:
        self.watched_threads = {threading.get_ident()}  # their ops are seen
        self._cpu_times = {thread: processes.cpu_time(thread) for thread in _other_threads()}

    def during_a_call(self, only_by_ops: bool = True) -> str:
        """For memory that threads write `only_by_ops`, unlike a NumPy array."""
        for thread in {*self._cpu_times, *_other_threads()} - {threading.current_thread()}:
            now = processes.cpu_time(thread)
            has_run = now is None or now != self._cpu_times.get(thread)
            if has_run and not (only_by_ops and thread.ident in self.watched_threads):
                return f"the thread {thread.name!r}, whose writes this run does not see"
        return ""

    def between_calls(self, device: str, is_older: bool) -> str:
        """For memory on that type of device, which `is_older` than the run or came from an unchecked op."""
        if device == "cpu":  # even PyTorch's own C++ code writes there outside any op, as SobolEngine does
            return "native code on the host"
        if device == "cuda" and is_older and sys.modules.keys() & _CUDA_LIBRARIES:
            return "a library that took its address before this run saw it"
        if extension := next(filter(_takes_tensors, _loaded_libraries()), None):
            return f"the extension {Path(extension).name}"
        return self.during_a_call()


def _other_threads() -> list[threading.Thread]:
    return [t for t in threading.enumerate() if t is not threading.current_thread() and may_run_ops(t)]


def _loaded_libraries() -> list[str]:
    try:
        paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    except OSError:
        paths = {str(vars(module).get("__file__")) for module in list(sys.modules.values()) if module}
    torch_itself = tuple(
        str(Path(torch.__file__).resolve().parents[1] / name) + os.sep for name in ("torch", "functorch")
    )
    return sorted(p for p in paths if p.endswith((".so", ".pyd")) and not p.startswith(torch_itself))


@functools.cache
def _takes_tensors(path: str) -> bool:
    """The whole file is searched, since auditwheel moves the names of what a library links to to its end."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        return library.find(b"PyInit_") >= 0 and any(library.find(name) >= 0 for name in _DIRECT_ACCESS)
    return False
