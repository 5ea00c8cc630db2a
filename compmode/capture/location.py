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


class _Place:
    """A module under one of its paths. One that several others hold has a place under each."""

    __slots__ = ("below", "module", "site")

    def __init__(self, module: torch.nn.Module, site: Site) -> None:
        self.module, self.site = weakref.ref(module), site
        self.below: dict[int, list[_Place]] = {}

    def places_of(self, module: torch.nn.Module, known: dict[int, _Place]) -> list[_Place]:
        """Of a module that this one calls."""
        places = self.below.get(id(module))
        if places is None or places[0].module() is not module:
            self.below = {key: each for key, each in list(self.below.items()) if each[0].module() is not None}
            places = self.below[id(module)] = [_Place(module, site) for site in self._sites(module, known)]
        return places

    def _sites(self, module: torch.nn.Module, known: dict[int, _Place]) -> list[Site]:
        paths, own = _shortest_paths(self.module(), module), known.get(id(module))
        if not paths and own is not None and own.module() is module and _is_held(own.site.module):
            return [Site(own.site.module, caller=self.site.caller or self.site.module)]
        paths = paths or [f"<{type(module).__name__}>"]
        return [Site(f"{self.site.module}.{path}".lstrip("."), caller=self.site.caller) for path in paths]


def _is_held(path: str) -> bool:
    return bool(path) and "<" not in path


def _shortest_paths(holder: torch.nn.Module | None, wanted: torch.nn.Module) -> list[str]:
    level, seen = [("", holder)], set[int]()
    while level:
        seen.update(id(module) for _, module in level)
        level = [
            (f"{path}.{name}", child)
            for path, module in level
            for name, child in program.children(module).items()
            if id(child) not in seen
        ]
        if paths := [path[1:] for path, module in level if module is wanted]:
            return paths
    return []


class _Thread(threading.local):
    def __init__(self) -> None:
        # Of each running module: its id, its place, and how often it has called each that it holds twice.
        self.modules: list[tuple[int, _Place, dict[int, int]]] = []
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
        self._known: dict[int, _Place] = {}  # for a module that is called with no caller, or by a stranger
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

    def enter_module(self, module: torch.nn.Module) -> None:
        stack, key = self._thread.modules, id(module)
        places = stack[-1][1].below.get(key, ()) if stack else ()
        if len(places) == 1 and places[0].module() is module and stack[0][0] != key:  # the usual case
            stack.append((key, places[0], {}))
            return
        known = self._known.get(key)
        if known is not None and known.module() is not module:
            known = None
        if stack and (known is None or not known.site.module or stack[0][0] == key):
            # PyTorch calls no hook when an interrupt ends a module, so this may be a new top-level call.
            running = program.running_modules()[1:]
            stack[:] = [entry for entry in stack if entry[0] in running]
        if not stack:
            self._just_stepped.clear()
            if not self._manual_steps and not program.in_backward():
                self.step = self._top_level_calls
                self._top_level_calls += 1
                self.period += 1
            place = known or self._learn(module)
        else:
            _, caller, turns = stack[-1]
            places = caller.places_of(module, self._known)
            place = places[0]
            if len(places) > 1:  # as in a list of one layer, which is gone through in order
                turns[key] = turn = turns.get(key, -1) + 1
                place = places[turn % len(places)]
            if known is None or not known.site.module:
                self._remember({key: place})
        stack.append((key, place, {}))

    def _learn(self, root: torch.nn.Module) -> _Place:
        self._remember({id(module): _Place(module, Site(name)) for name, module in root.named_modules()})
        return self._known[id(root)]

    def _remember(self, places: dict[int, _Place]) -> None:
        self._known = {
            key: place for key, place in list(self._known.items()) if place.module() is not None
        } | places

    def leave_module(self, module: torch.nn.Module) -> None:
        stack = self._thread.modules
        if stack and stack[-1][0] == id(module):
            stack.pop()
        elif any(entry[0] == id(module) for entry in stack):
            while stack.pop()[0] != id(module):
                pass

    def leave_all_modules(self) -> None:
        self._thread.modules.clear()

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
            return stack[-1][1].site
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
        if program.in_backward() and program.is_foreign_thread():
            # Autograd's own thread has no Python callers: the run's thread is waiting in backward().
            frames = user_frames(sys._current_frames().get(self._owner)) + frames
        return summarised(frames)
