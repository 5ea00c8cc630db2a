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
from traceback import StackSummary
from types import CodeType, FrameType, ModuleType
from typing import Generic, TypeVar

import torch
import wrapt

from compmode.compat import autograd_graph, program

_PACKAGE = Path(__file__).parents[1]
_ENGINE = (
    "backends",
    "capture",
    "checks",
    "compat",
    "frontends",
    "graphs",
    "session",
    "shrink",
    "sim",
    "sweeps",
    "verification",
)
_not_the_users = (
    *(f"{Path(str(module.__file__)).parent}{os.sep}" for module in (torch, wrapt)),
    *(f"{_PACKAGE / name}{os.sep}" for name in _ENGINE),
    str(Path(threading.__file__).with_name("contextlib.py")),
    "<frozen ",
)
_MOST_FORWARD_SITES = 200_000
# A module that is made inside a forward sets off a search of all that its caller holds. This many do.
_MOST_SEARCHES = 8

T = TypeVar("T")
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
    caller: str = ""  # the path of a module that called this one without holding it, which patterns match too


_NOWHERE = Site("")


class _ByModule(Generic[T]):
    """A table that keeps no module alive, and calls none of a module's methods, such as `__hash__`."""

    __slots__ = ("_entries", "_prune_at")

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[torch.nn.Module], T]] = {}
        self._prune_at = 64

    def of(self, module: torch.nn.Module) -> T | None:
        entry = self._entries.get(id(module))
        return entry[1] if entry is not None and entry[0]() is module else None

    def items(self) -> list[tuple[torch.nn.Module, T]]:
        return [(module, value) for alive, value in self._entries.values() if (module := alive()) is not None]

    def add(self, module: torch.nn.Module, value: T) -> T:
        if len(self._entries) >= self._prune_at:  # only as it doubles, so that adding takes constant time
            self._entries = {key: each for key, each in list(self._entries.items()) if each[0]() is not None}
            self._prune_at = 2 * len(self._entries) + 64
        self._entries[id(module)] = weakref.ref(module), value
        return value


class _Place:
    """A module under one of its paths. One that several others hold has a place under each."""

    __slots__ = ("below", "module", "paths", "site")

    def __init__(self, module: torch.nn.Module, site: Site) -> None:
        self.module, self.site = weakref.ref(module), site
        self.below: _ByModule[list[_Place]] = _ByModule()  # of the modules that this one has called
        self.paths: _ByModule[list[str]] = _ByModule()  # of those that it holds, from here

    def places_of(self, module: torch.nn.Module, own: _Place | None, may_search: bool) -> list[_Place]:
        """Of a module that this one calls for the first time. `own` is where that was first found."""
        if may_search and self.paths.of(module) is None:
            self.paths = _shortest_paths(self.module())
        paths = self.paths.of(module)
        if paths is None and own is not None and _is_held(own.site.module):
            sites = [Site(own.site.module, caller=self.site.caller or self.site.module)]
        else:
            paths = paths or [f"<{type(module).__name__}>"]
            sites = [
                Site(f"{self.site.module}.{path}".lstrip("."), caller=self.site.caller) for path in paths
            ]
        return self.below.add(module, [_Place(module, site) for site in sites])


def _is_held(path: str) -> bool:
    return bool(path) and "<" not in path


def _shortest_paths(holder: torch.nn.Module | None) -> _ByModule[list[str]]:
    """Of every module inside the holder."""
    found: _ByModule[list[str]] = _ByModule()
    level = [("", holder)]
    while level:
        level = [
            (f"{path}.{name}", child)
            for path, module in level
            for name, child in program.children(module).items()
            if child is not None and child is not holder and found.of(child) is None
        ]
        for path, module in level:
            assert module is not None
            (found.of(module) or found.add(module, [])).append(path[1:])
    return found


@dataclass(slots=True)
class _Running:
    """One call of a module."""

    place: _Place
    turns: dict[int, int]  # how often it has called each module that it holds twice
    strangers: int = 0  # how many modules it has called that it does not hold


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[_Running] = []
        self.last_node = -1
        self.optimizer_frame: FrameType | None = None


class Location:
    def __init__(self) -> None:
        self.step = 0
        self.optimizer_step: int | None = None  # until an optimizer runs, in what turns out to be step 0
        self.period = 0  # it rises whenever either of those may have changed
        self._just_stepped: set[int] = set()  # the optimizers that have, since the last top-level call
        self._top_level_calls = 0
        self._manual_steps = 0
        self._owner = threading.get_ident()
        self._thread = _Thread()
        self._known: _ByModule[_Place] = (
            _ByModule()
        )  # for one that is called with no caller, or by a stranger
        self._distinct_sites: weakref.WeakValueDictionary[object, Site] = weakref.WeakValueDictionary()
        # A ring by autograd node number, so that its size does not follow the length of the run.
        self._forward_nodes = array("q")
        self._forward_sites: list[Site] = []
        # Nodes that a checkpoint makes in backward, with that pass: autograd's threads count from 0 again.
        self._recomputed: dict[int, tuple[int, Site]] = {}

    def release(self) -> None:
        self._forward_nodes, self._forward_sites = array("q"), []

    def next_step(self) -> None:
        self._manual_steps += 1
        self.step = self._manual_steps
        self.period += 1

    @property
    def modules(self) -> list[_Running]:
        """This thread's stack. Whoever calls `enter_module` cuts it back when that module ends."""
        return self._thread.modules

    def enter_module(self, module: torch.nn.Module) -> None:
        stack = self._thread.modules
        if not stack:
            self._just_stepped.clear()
            if not self._manual_steps and not program.in_backward():
                self.step = self._top_level_calls
                self._top_level_calls += 1
                self.period += 1
            stack.append(_Running(self._known.of(module) or self._learn(module), {}))
            return
        caller = stack[-1]
        places = caller.place.below.of(module) or self._places_below(caller, module)
        place = places[0]
        if len(places) > 1:  # as in a list of one layer, which is gone through in order
            caller.turns[id(module)] = turn = caller.turns.get(id(module), -1) + 1
            place = places[turn % len(places)]
        stack.append(_Running(place, {}))

    def _places_below(self, caller: _Running, module: torch.nn.Module) -> list[_Place]:
        known = self._known.of(module)
        places = caller.place.places_of(module, known, caller.strangers < _MOST_SEARCHES)
        caller.strangers += caller.place.paths.of(module) is None
        if known is None or not known.site.module:
            self._known.add(module, places[0])
        return places

    def _learn(self, root: torch.nn.Module) -> _Place:
        place = self._known.add(root, _Place(root, Site("")))
        place.paths = _shortest_paths(root)
        for module, paths in place.paths.items():
            self._known.add(module, _Place(module, Site(paths[0])))
        return place

    def enter_optimizer(self, optimizer: object, frame: FrameType) -> None:
        if self.in_optimizer():  # it is another's inner one, or its base class
            return
        self._thread.optimizer_frame = frame
        if id(optimizer) in self._just_stepped:
            self._just_stepped.clear()
        # One that follows another at once, for other parameters, still belongs to that one's step.
        self.optimizer_step = (self.optimizer_step or 0) - bool(self._just_stepped)
        self.period += 1

    def leave_optimizer(self, optimizer: object, frame: FrameType, has_updated: bool) -> None:
        if frame is self._thread.optimizer_frame:
            self._thread.optimizer_frame = None
            if has_updated or self._just_stepped:
                self._just_stepped.add(id(optimizer))
                self.optimizer_step = (self.optimizer_step or 0) + 1
            self.period += 1

    def in_optimizer(self) -> bool:
        wanted = self._thread.optimizer_frame
        if wanted is None:
            return False
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not wanted:
            frame = frame.f_back
        if frame is None:  # the step raised, and so never said that it ended
            self._thread.optimizer_frame = None
        return frame is not None

    def note_forward(self, with_frames: bool = True, since: int | None = None) -> None:
        """Remembers where the autograd node of the current op, if any, was made; or all `since` one."""
        node = program.next_autograd_node() - 1
        if node == self._thread.last_node and since is None:
            return
        self._thread.last_node = node
        site = self.site()
        if with_frames:
            site = Site(site.module, user_frames(sys._getframe()), caller=site.caller)
            # Each step repeats the same few sites, so they are kept once.
            with contextlib.suppress(TypeError):  # code that Dynamo wrote may hold a dict, so has no hash
                site = self._distinct_sites.setdefault((site.module, site.caller, site.forward_frames), site)
        numbers = (node,) if since is None else range(since, node + 1)
        if program.in_backward():
            if not self._recomputed:
                program.when_backward_ends(self._recomputed.clear)
            self._recomputed |= dict.fromkeys(numbers, (autograd_graph.current_pass(), site))
            return
        self._recomputed.clear()  # if that backward raised
        if not self._forward_nodes:
            self._forward_sites = [_NOWHERE] * _MOST_FORWARD_SITES
            self._forward_nodes = array("q", [-1]) * _MOST_FORWARD_SITES
        for number in numbers:
            place = number % _MOST_FORWARD_SITES
            self._forward_nodes[place], self._forward_sites[place] = number, site

    def site(self) -> Site:
        stack = self._thread.modules
        if stack:
            return stack[-1].place.site
        node = program.current_autograd_node()
        if node is not None and self._forward_nodes:
            # An in-place op on a view gets further nodes just after its own.
            for number in range(node, node - 3, -1):
                if (made := self._recomputed.get(number)) and made[0] != autograd_graph.current_pass():
                    return made[1]
                if self._forward_nodes[number % _MOST_FORWARD_SITES] == number:
                    return self._forward_sites[number % _MOST_FORWARD_SITES]
        return _NOWHERE

    def stack(self) -> StackSummary:
        frames = user_frames(sys._getframe())
        if program.in_backward() and program.is_foreign_thread(threading.current_thread()):
            # Autograd's own thread has no Python callers: the run's thread is waiting in backward().
            frames = user_frames(sys._current_frames().get(self._owner)) + frames
        return summarised(frames)
