"""The golden of a pair, and the test of whether a pair is one at all.

A guess pairs modules that may differ on purpose: a port permutes its query's rows, or folds a scale into a
weight, and makes up for that later. A real fault explains what the candidate does next, once the reference
is handed the wrong output. Such a convention explains nothing, so that pair is dissolved.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from compmode.capture.values import tensors_by_label
from compmode.compat import dispatch, program
from compmode.core import tensors
from compmode.judge.case import NoVerdict
from compmode.modules import running
from compmode.modules.links import NEAR, Link, distance
from compmode.modules.pairing import Pair
from compmode.modules.rows import Frame
from compmode.modules.running import Traced

_SAME = 0.02  # two tensors this near are one, whatever their labels
_SUSPECT_ULPS = 4
_LEAST_NOISE = 1e-5  # what several float32 ops make
_MOST_COMBINED = 5
_RISE, _FALL = 1.5, 3.0

Errors = dict[str, float]


class Goldens:
    def __init__(
        self, root: Pair, theirs: Sequence[Traced], width: torch.dtype, eps: float, frame: Frame | None
    ) -> None:
        """`eps` is the candidate's coarsest ULP, and `frame` has the rows of the inputs."""
        self.root, self._theirs, self._width, self._frame = root, theirs, width, frame
        self._floor = _SUSPECT_ULPS * max(eps, _LEAST_NOISE)
        self.dissolved: list[Pair] = []
        self._parts = [*theirs[0].module.modules(), *theirs[0].module.parameters()]
        self._errors: dict[Pair, Errors] = {}
        for pair in list(root.innermost_first()):
            self._settle(pair)

    def given(self, pair: Pair, inner: Sequence[Pair]) -> list[Link]:
        return [*pair.inputs, *(link for cut in inner for link in cut.outputs)]

    def made(self, pair: Pair, inner: Sequence[Pair]) -> dict[str, Link]:
        """What the pair's own code makes, in the order in which it does."""
        found = [
            (f"{link.label} of {cut.ours.path}", link)
            for cut in sorted(inner, key=lambda cut: cut.ours.start)
            for link in cut.inputs
        ]
        # Hooks may collect the tensors of modules inside it, which the cuts pass by.
        inside = (each for cut in inner for each in cut.innermost_first())
        known = {(id(x.ours), id(x.theirs)) for p in inside for x in (*p.inputs, *p.outputs)}
        first = next(iter(pair.ours.outputs.values()), None)
        own = (x for x in pair.outputs if x.ours is first or (id(x.ours), id(x.theirs)) not in known)
        found += [(link.label, link) for link in own]
        seen: dict[str, Link] = {}
        for label, link in found:
            while label in seen:  # a module that is called again
                label += "'"
            seen[label] = link
        return seen

    def run(self, pair: Pair, inner: Sequence[Pair], values: Sequence[Tensor]) -> dict[str, Tensor]:
        """Given tensors in the place of `given`, those of `made`. Any that it does not make is left out."""
        call = cast(Traced, pair.theirs)
        remaining = iter(values)
        handed = {
            each: {id(link.theirs): next(remaining) for link in found}
            for each, found in ((pair, pair.inputs), *((cut, cut.outputs) for cut in inner))
        }
        cuts = {cut.theirs: cut for cut in inner}
        due: defaultdict[torch.nn.Module, deque[Pair | None]] = defaultdict(deque)
        for other in self._theirs:
            if call.holds(other) and not any(cut.holds(other) for cut in cuts):
                due[other.module].append(cuts.get(other))
        found: dict[int, Tensor] = {}  # by the id of a link
        is_inside = False

        def around(module: torch.nn.Module, original: Callable[..., Any]) -> Callable[..., Any]:
            def cut_or_run(*args: Any, **kwargs: Any) -> Any:
                nonlocal is_inside
                args, kwargs = running.without_float64_masks((args, kwargs))
                cut = due[module].popleft() if due[module] and not is_inside else None
                if cut is None:
                    return original(*args, **kwargs)
                theirs = cast(Traced, cut.theirs)
                now = running.labelled((args, kwargs))
                _take(found, cut.inputs, now)
                if any(now[label].shape != x.shape for label, x in theirs.inputs.items() if label in now):
                    return original(*args, **kwargs)
                if all(id(x) in handed[cut] for x in theirs.outputs.values()):
                    return self._filled(theirs.result, handed[cut])
                is_inside = True
                try:
                    with dispatch.unwatched():  # its rounding is not this pair's
                        own = tensors_by_label("output", original(*args, **kwargs))
                finally:
                    is_inside = False
                rest = {id(x): own[label] for label, x in theirs.outputs.items() if label in own}
                return self._filled(theirs.result, rest | handed[cut])

            return cut_or_run

        with contextlib.ExitStack() as undo:
            for module in due:
                program.around_calls(undo, module, functools.partial(around, module))
            args, kwargs = self._filled(call.arguments, handed[pair])
            _take(
                found,
                pair.outputs,
                running.outputs_of(call.module(*args, **kwargs), pair.outer is None),
            )
        return {label: found[id(link)] for label, link in self.made(pair, inner).items() if id(link) in found}

    def _filled(self, template: Any, values: Mapping[int, Tensor]) -> Any:
        """With copies, since the reference may write to them."""
        copies = {key: tensors.widened(x, self._width).clone() for key, x in values.items()}

        def chosen(kept: Tensor) -> Tensor:
            if id(kept) in copies:
                return copies[id(kept)].to(kept.dtype)
            with dispatch.unwatched():
                return tensors.lazy_copy(kept)

        return running.copied(template, chosen, self._parts)

    def comparable(self, values: Tensor, like: Link) -> Tensor:
        """Without padding. Each dtype has a mask of its own."""
        values = values if self._frame is None else self._frame.without_padding(values)
        if not values.is_floating_point():
            return values.to(like.ours.dtype) if not tensors.is_inexact(values.dtype) else values
        is_mask = tensors.holds_masks(like.theirs) and float(like.theirs.max()) <= 0
        return values.clamp(min=-tensors.MASK_LEVEL) if is_mask else values

    def tried(self, pair: Pair, inner: Sequence[Pair], values: Sequence[Tensor]) -> dict[str, Tensor]:
        """`run`, or nothing if that raises. The check meets the error again, and says what it means."""
        try:
            return self.run(pair, inner, values)
        except Exception as error:
            dispatch.recover(error)
            return {}

    def errors(self, pair: Pair, inner: Sequence[Pair]) -> Errors:
        made = self.made(pair, inner)
        found = self.tried(pair, inner, [link.laid_out for link in self.given(pair, inner)])
        return {
            label: distance(*(self.comparable(x, link) for x in (link.laid_out, found[label])))
            if label in found
            else math.inf
            for label, link in made.items()
        }

    def _settle(self, pair: Pair) -> None:
        """The pairs inside it have been through this."""
        is_same = pair.ours.kind == pair.theirs.kind
        inputs = pair.inputs = [link for link in pair.inputs if link.fits]
        pair.outputs = [link for link in pair.outputs if link.fits]
        if not pair.outputs and not pair.is_certain:
            pair.dissolve()
            return
        errors = self.errors(pair, pair.inner)
        # Beside the first, a far input is an activation after a fault, or something else of the same size.
        for link in (link for link in inputs[1:] if link.distance > _SAME and not is_same):
            kept, pair.inputs = pair.inputs, [x for x in pair.inputs if x is not link]
            if sum((without := self.errors(pair, pair.inner)).values()) <= sum(errors.values()) + self._floor:
                errors = without
            else:
                pair.inputs = kept
        tried: list[list[Pair]] = []
        while groups := [group for group in self._suspects(pair, errors) if group not in tried]:
            tried.append(group := groups[0])
            inner = [each for cut in pair.inner for each in (cut.inner if cut in group else [cut])]
            without = self.errors(pair, inner)
            if self._explain_nothing(group, errors, without):
                errors = without
                for cut in group:
                    cut.dissolve()
                self.dissolved += group
        self._errors[pair] = errors

    def _worst(self, cut: Pair, errors: Errors) -> float:
        """Of what it makes, and of what it is given."""
        given = [
            error for label, error in errors.items() if label.rstrip("'").endswith(f" of {cut.ours.path}")
        ]
        return max([*self._errors[cut].values(), *(error for error in given if error > NEAR)], default=0.0)

    def _suspects(self, pair: Pair, errors: Errors) -> list[list[Pair]]:
        """Each alone; then the grossest together, since a query and a key are permuted alike."""
        guesses = (cut for cut in pair.inner if not (cut.is_certain or any(x.overflows for x in cut.outputs)))
        suspects = [cut for cut in guesses if self._worst(cut, errors) > self._floor]
        gross = [cut for cut in suspects if self._worst(cut, errors) > NEAR]
        sizes = range(2, len(gross) + 1) if len(gross) <= _MOST_COMBINED else [len(gross)]
        together = (group for size in sizes for group in itertools.combinations(gross, size))
        return [*([cut] for cut in suspects), *map(list, together)]

    def _explain_nothing(self, group: Sequence[Pair], errors: Errors, without: Errors) -> bool:
        floor = self._floor / _SUSPECT_ULPS
        # What the pairs inside those are given is new, and would have been right if they explained anything.
        if any(error > _RISE * errors.get(label, 0.0) + floor for label, error in without.items()):
            return False
        falls = any(
            errors[label] > _FALL * error + floor for label, error in without.items() if label in errors
        )
        return falls or all(self._worst(cut, errors) > NEAR for cut in group)


def _take(found: dict[int, Tensor], wanted: Sequence[Link], now: Mapping[str, Tensor]) -> None:
    """The tensors that stand where the links' stood in the reference's own run."""
    for link in wanted:
        if link.other in now and now[link.other].shape == link.theirs.shape:
            found[id(link)] = now[link.other].clone()


def require_all(found: Mapping[str, Tensor], wanted: Mapping[str, Link]) -> None:
    for label in wanted.keys() - found.keys():
        raise NoVerdict(f"on the candidate's inputs, the reference makes nothing of the shape of {label}")
