"""Where in the user's program a call happens: step, module and source line, forward or backward."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from array import array
from dataclasses import dataclass
from pathlib import Path
from traceback import StackSummary, walk_stack
from types import CodeType, FrameType, ModuleType

import torch
import wrapt

_PACKAGE = Path(__file__).parents[1]
_not_the_users = (
    *(f"{Path(str(module.__file__)).parent}{os.sep}" for module in (torch, wrapt)),
    *(f"{_PACKAGE / name}{os.sep}" for name in ("engine", "frontends", "graphs", "sim", "verification")),
    str(Path(threading.__file__).with_name("contextlib.py")),
    "<frozen ",
)
_MOST_FORWARD_SITES = 200_000
_MODULE_CALL = torch.nn.Module._call_impl.__code__

Frames = tuple[tuple[CodeType, int], ...]


def skip_frames_of(package: ModuleType) -> None:
    """For a library that stands between the user's line and the op."""
    global _not_the_users
    folders = (f"{folder}{os.sep}" for folder in package.__path__)
    _not_the_users = tuple(dict.fromkeys((*_not_the_users, *folders)))


def user_frames(frame: FrameType | None) -> Frames:
    """Outermost first. Source lines are only looked up for a mismatch."""
    found = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_not_the_users):
            found.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(found))


def summarised(frames: Frames) -> StackSummary:
    return StackSummary.from_list([(code.co_filename, line, code.co_name, None) for code, line in frames])


@dataclass(frozen=True)
class Site:
    module: str
    forward_frames: Frames | None = None  # of the op that a backward op differentiates
    in_graph: bool = False  # a graph's node, which has no source line


_NOWHERE = Site("")
_next_node = torch._C._autograd._get_sequence_nr


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[int, Site]] = []
        self.last_node = -1
        self.optimizer_frame: FrameType | None = None


class Location:
    def __init__(self) -> None:
        self.step = 0
        self._top_level_calls = 0
        self._manual_steps = 0
        self._owner = threading.get_ident()
        self._thread = _Thread()
        self._named: dict[int, tuple[weakref.ref[torch.nn.Module], Site]] = {}
        self._distinct_sites: weakref.WeakValueDictionary[object, Site] = weakref.WeakValueDictionary()
        # A ring by autograd node number, so that its size does not follow the length of the run.
        self._forward_nodes = array("q")
        self._forward_sites: list[Site] = []

    def release(self) -> None:
        self._forward_nodes, self._forward_sites = array("q"), []

    def next_step(self) -> None:
        self._manual_steps += 1
        self.step = self._manual_steps

    def enter_module(self, module: torch.nn.Module) -> None:
        stack, key = self._thread.modules, id(module)
        named = self._named.get(key)
        site = named[1] if named is not None and named[0]() is module else None
        if stack and (site is None or not site.module or stack[0][0] == key):
            # PyTorch calls no hook when an interrupt ends a module, so this may be a new top-level call.
            running = _running_modules()[1:]
            stack[:] = [entry for entry in stack if entry[0] in running]
        if not stack and not self._manual_steps and not _in_backward():
            self.step = self._top_level_calls
            self._top_level_calls += 1
        if site is None:
            site = self._name(module, stack[-1][1].module if stack else None)
        stack.append((key, site))

    def _name(self, root: torch.nn.Module, caller: str | None) -> Site:
        # A module that its caller does not hold as a child has no path of its own.
        prefix = "" if caller is None else f"{caller}.<{type(root).__name__}>".lstrip(".")
        named = {key: entry for key, entry in list(self._named.items()) if entry[0]() is not None}
        for name, module in root.named_modules(prefix=prefix):
            if caller is None or id(module) not in named:
                named[id(module)] = weakref.ref(module), Site(name)
        self._named = named
        return named.get(id(root), (None, _NOWHERE))[1]

    def leave_module(self, module: torch.nn.Module) -> None:
        stack = self._thread.modules
        if stack and stack[-1][0] == id(module):
            stack.pop()
        elif any(key == id(module) for key, _ in stack):
            while stack.pop()[0] != id(module):
                pass

    def leave_all_modules(self) -> None:
        self._thread.modules.clear()

    def enter_optimizer(self, frame: FrameType) -> None:
        self._thread.optimizer_frame = frame

    def leave_optimizer(self) -> None:
        self._thread.optimizer_frame = None

    def in_optimizer(self) -> bool:
        wanted = self._thread.optimizer_frame
        if wanted is None:
            return False
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not wanted:
            frame = frame.f_back
        if frame is None:  # the step raised, and so never said that it ended
            self.leave_optimizer()
        return frame is not None

    def note_forward(self, with_frames: bool = True) -> None:
        """Remembers where the autograd node of the current op, if it has one, was made."""
        node = _next_node() - 1
        if node == self._thread.last_node:
            return
        self._thread.last_node = node
        if _in_backward():
            return
        site = self.site()
        if with_frames:
            site = Site(site.module, user_frames(sys._getframe()))
            # Each step repeats the same few sites, so they are kept once.
            with contextlib.suppress(TypeError):  # code that Dynamo wrote may hold a dict, so has no hash
                site = self._distinct_sites.setdefault((site.module, site.forward_frames), site)
        if not self._forward_nodes:
            self._forward_sites = [_NOWHERE] * _MOST_FORWARD_SITES
            self._forward_nodes = array("q", [-1]) * _MOST_FORWARD_SITES
        place = node % _MOST_FORWARD_SITES
        self._forward_nodes[place], self._forward_sites[place] = node, site

    def site(self) -> Site:
        stack = self._thread.modules
        if stack:
            return stack[-1][1]
        node = torch._C._current_autograd_node()
        if node is not None and self._forward_nodes:
            # An in-place op on a view gets further nodes just after its own.
            for number in range(node._sequence_nr(), node._sequence_nr() - 3, -1):
                if self._forward_nodes[number % _MOST_FORWARD_SITES] == number:
                    return self._forward_sites[number % _MOST_FORWARD_SITES]
        return _NOWHERE

    def stack(self) -> StackSummary:
        frames = user_frames(sys._getframe())
        if _in_backward() and isinstance(threading.current_thread(), threading._DummyThread):
            # Autograd's own thread has no Python callers: the run's thread is waiting in backward().
            frames = user_frames(sys._current_frames().get(self._owner)) + frames
        return summarised(frames)


def _running_modules() -> list[int]:
    """Their ids, innermost first."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is _MODULE_CALL)
    return [id(frame.f_locals["self"]) for frame in frames]


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
