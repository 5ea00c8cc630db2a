"""Runs host code that may crash or hang, such as a native kernel on arguments that nobody gave it.

It runs in a forked child, which has the tensors and the golden without pickling them. Only JSON comes back.
The child holds none of the program's files, signal handlers or finalizers, and must not touch a device.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from compmode.compat import dispatch

_LONGEST_WAIT = 86_400.0  # seconds; timers overflow at larger ones

Task = Callable[[], Any]

_thread = threading.local()


def is_forking() -> bool:
    """For at-fork hooks: whether this fork is one of ours, and not the program's."""
    return getattr(_thread, "forking", False)


def results(tasks: Sequence[Task], deadline: float) -> list[Any]:
    """What each task returns, in order; None for one that raises or kills its process.

    The list is shorter if `deadline` (of `time.monotonic`) comes first, or if there is no way to fork.
    """
    found: list[Any] = []
    deadline = min(deadline, time.monotonic() + _LONGEST_WAIT)
    with contextlib.suppress(OSError):  # out of memory, processes or descriptors
        while hasattr(os, "fork") and len(found) < len(tasks) and time.monotonic() < deadline:
            _in_child(tasks[len(found) :], deadline, found.append)
    return found


def _in_child(tasks: Sequence[Task], deadline: float, take: Callable[[Any], None]) -> None:
    parent, child = os.getpid(), 0
    ours, theirs = multiprocessing.Pipe(duplex=False)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        try:
            # No handler may run in the child, or raise before the parent knows whom to kill.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            _thread.forking = True
            with dispatch.on_host():  # Python and JAX warn of a deadlock in the child, which a timer ends
                child = os.fork()
            if not child:
                _detach(theirs, deadline)
                for task in tasks:
                    theirs.send_bytes(json.dumps(task()).encode())
        finally:
            if os.getpid() != parent:
                os._exit(0)
            _thread.forking = False
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        for _ in tasks:
            if not ours.poll(max(0.0, deadline - time.monotonic())):
                break
            take(json.loads(ours.recv_bytes()))
    except (EOFError, ValueError):
        if time.monotonic() < deadline:
            take(None)
    finally:
        ours.close()
        # A program that ignores SIGCHLD has no children to wait for, and this one's id may be free again.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if child and not os.waitpid(child, os.WNOHANG)[0]:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _detach(kept: Connection, deadline: float) -> None:
    """Leaves the child no way to reach the program, and lets it die without a trace."""
    import resource  # Windows has none

    gc.freeze()  # or the finalizers of the program's garbage would run twice
    sys.settrace(None)
    sys.setprofile(None)
    descriptors = {int(name) for name in os.listdir("/dev/fd")} - {kept.fileno()}
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors - {null}:
        os.dup2(null, descriptor)  # closing it would free its number for another file

    # `_exit` as the handler leaves no core dump, no traceback from faulthandler and no crash report.
    libc = ctypes.CDLL(None)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for name in ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGABRT", "SIGALRM"):
        libc.signal(int(getattr(signal, name)), libc._exit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # It ends even if its parent is killed meanwhile.
    signal.setitimer(signal.ITIMER_REAL, max(0.001, deadline - time.monotonic()))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux kills this one
    torch.set_num_threads(1)  # OpenMP's threads did not come along, and it would wait for them


def cpu_time(thread: threading.Thread) -> int | None:
    """The nanoseconds for which that thread has run. None if it has ended, or the system is not Linux."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:
        # Linux's number for a thread's clock. `pthread_getcpuclockid` may crash if the thread has just ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return None
