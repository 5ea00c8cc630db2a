"""How much memory a device has, and has free. The host's is within the process's and container's limits."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

# For each version of cgroups: its folder, and its names for the limit, the usage and the idle file cache.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_SMALL = 64 << 20  # not worth asking about


def _limits() -> Iterator[tuple[int, int]]:
    """The total and the free bytes by each."""
    host = psutil.virtual_memory()
    yield host.total, host.available
    if hasattr(psutil, "RLIMIT_AS"):  # batch schedulers set these, as `ulimit -v` and `ulimit -d` do
        process = psutil.Process()
        for resource, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (most := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield most, most - getattr(process.memory_info(), field)
    for folder, limit, usage, cache in _CGROUPS:
        with contextlib.suppress(ValueError, OSError):  # with no limit, it says "max"
            most, used = (int((folder / name).read_text()) for name in (limit, usage))
            idle = re.findall(rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
            yield most, most - used + sum(map(int, idle))


def _of(device: Any) -> Iterable[tuple[int, int]]:
    """A device that does not say is taken to share the host's memory."""
    module: Any = device and getattr(sys.modules["torch"], device.type, None)
    if not hasattr(module, "mem_get_info"):
        return _limits()
    left, most = module.mem_get_info(device)
    return [(most, left + module.memory_reserved(device) - module.memory_allocated(device))]


def total(device: Any = None) -> int:
    return min(most for most, _ in _of(device))


def free(device: Any = None) -> int:
    return min(left for _, left in _of(device))


def require(size: int) -> None:
    """Linux grants an allocation that it cannot back, and kills the process once that is written."""
    if size > _SMALL and size > (left := free()):
        raise MemoryError(f"it would take about {size / 1e9:.2g} GB, and the host has {left / 1e9:.2g} free")


def ran_out(error: BaseException | None) -> bool:
    """Whether this is how Python or PyTorch says that an allocation was refused, or was caused by that."""
    if error is None:
        return False
    is_said = any(words in str(error) for words in ("DefaultCPUAllocator", "bad_alloc", "out of memory"))
    return isinstance(error, MemoryError) or is_said or ran_out(error.__cause__)
