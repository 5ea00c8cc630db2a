"""Raw memory and system calls for workers, which import no torch."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def read_bytes(address: int, size: int) -> bytes:
    return ctypes.string_at(address, size) if size else b""


def write_bytes(address: int, size: int, data: bytes) -> None:
    """As much of the data as fits."""
    ctypes.memmove(address, data, min(len(data), size))


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
