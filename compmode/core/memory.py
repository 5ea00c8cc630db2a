"""How much memory the host has, and has free, within the limits of this process and its container."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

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


def total() -> int:
    return min(most for most, _ in _limits())


def free() -> int:
    return min(left for _, left in _limits())


def require(size: int) -> None:
    """Linux grants an allocation that it cannot back, and kills the process once that is written."""
    if size > _SMALL and size > (left := free()):
        raise MemoryError(f"it would take about {size / 1e9:.2g} GB, and the host has {left / 1e9:.2g} free")


def ran_out(error: Exception) -> bool:
    """Whether this is how Python or PyTorch says that the host refused an allocation."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error)
