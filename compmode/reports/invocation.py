"""Tells which runs belong together: those of one command, whichever of its processes made them."""

from __future__ import annotations

import multiprocessing
import os
import re
import shlex
import socket
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Set by whoever starts a command on purpose: all that runs under it is one invocation.
_GIVEN = "_COMPMODE_INVOCATION"
# Left by a process that has written a report: its children join it in the folders that it wrote to.
_OFFERED = "_COMPMODE_REPORTER"
# Set by the start-up hook in the first process that the COMPMODE variable reached.
_FIRST_PROCESS = "_COMPMODE_PARENT"

_importer = os.getpid()
_random_token = uuid.uuid4().hex


class Invocation(NamedTuple):
    token: str
    command: str
    offered: str = ""  # a token to use instead, in a report that already holds it


def new(command: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The token of a fresh invocation, and the variables that put a process in it."""
    token = uuid.uuid4().hex
    return token, {_GIVEN: f"{token} {shlex.join(command)}"}


def current() -> Invocation:
    token, _, command = os.environ.get(_GIVEN, "").partition(" ")
    if token:
        return Invocation(token, command)
    token = _identity(_root_process()) or _random_token
    return Invocation(token, _command(), os.environ.setdefault(_OFFERED, token))


def share() -> None:
    """Puts every process that this one starts in its invocation."""
    token, command, _ = current()
    os.environ[_GIVEN] = f"{token} {command}"


def is_worker() -> bool:
    """Whether this process was forked, or started by multiprocessing."""
    return (
        os.getpid() != _importer
        or multiprocessing.parent_process() is not None
        # A child that is still importing its script has no parent process yet.
        or "--multiprocessing-fork" in sys.orig_argv
        or any(word.startswith("from multiprocessing.forkserver import") for word in sys.orig_argv)
    )


def test_id() -> str:
    return re.sub(r" \((setup|call|teardown)\)$", "", os.environ.get("PYTEST_CURRENT_TEST", ""))


def _command() -> str:
    """Much as it was typed: without the interpreter's folder, or the interpreter of an installed script."""
    words = sys.orig_argv or sys.argv
    if len(words) > 1 and os.path.isabs(words[1]) and Path(words[1]).parent == Path(words[0]).parent:
        words = words[1:]
    return shlex.join([*map(os.path.basename, words[:1]), *words[1:]])


def _root_process() -> int:
    if os.environ.get(_FIRST_PROCESS, "").isdecimal():
        return int(os.environ[_FIRST_PROCESS])
    if "LOCAL_RANK" in os.environ and not is_worker():  # torchrun and the launchers like it
        return os.getppid()
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid:
        return parent.pid
    return os.getppid() if "--multiprocessing-fork" in sys.orig_argv else _importer


def _identity(pid: int) -> str | None:
    """A name that relatives can work out for a process, and that a reused pid does not share."""
    try:
        start = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except (OSError, IndexError):
        return None
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{socket.gethostname()} {boot} {pid} {start}").hex
