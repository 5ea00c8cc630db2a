"""How an op's arguments are handed to a golden that need not take its `self` or output, nor use its names."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from compmode.checks.captured import Args, Kwargs


class Fit(NamedTuple):
    places: Sequence[int]  # the positional arguments that the golden gets
    by_place: Sequence[str]  # the keyword arguments that it gets after them
    keywords: Sequence[str]
    defaults: dict[str, Any]

    def apply(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if not kwargs and len(self.places) == len(args):
            return args, self.defaults
        positional = [*(args[place] for place in self.places), *(kwargs[name] for name in self.by_place)]
        return positional, {**self.defaults, **{name: kwargs[name] for name in self.keywords}}


def positional_names(parameters: inspect.Signature | None) -> list[str]:
    listed = parameters.parameters.values() if parameters else ()
    return [p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def fit(
    ours: inspect.Signature | None,
    theirs: inspect.Signature | None,
    written: Collection[str | int],
    count: int,
    keywords: Sequence[str],
    has_plain_self: bool,
) -> Fit:
    """For a call with `count` positional arguments. `has_plain_self`: the first is a `self` and no tensor."""
    takes_self = theirs is not None and next(iter(theirs.parameters), "") in ("self", "cls")
    starts = (1, 0) if has_plain_self and not takes_self else (0,)
    if theirs is None:
        return Fit(range(starts[0], count), (), keywords, {})
    positional = positional_names(ours)
    names = [*positional, *[""] * count][:count]
    for dropped in (set(), {name for name in written if name not in theirs.parameters}):
        for start in starts:
            kept = [place for place, name in enumerate(names) if not {name, place} & dropped][start:]
            rest = [name for name in keywords if name not in dropped]
            following = [name for name in positional[count:] if name not in dropped]
            for length in range(len(following) + 1):
                by_place = following[:length]
                if not set(by_place) <= set(rest):
                    break
                by_name = [name for name in rest if name not in by_place]
                try:
                    bound = theirs.bind(*kept, *by_place, **dict.fromkeys(by_name))
                except TypeError:
                    continue
                return Fit(kept, by_place, by_name, _defaults(ours, theirs, bound.arguments))
    return Fit(range(count), (), keywords, {})  # the golden's own TypeError will say what does not fit


def _defaults(
    ours: inspect.Signature | None, theirs: inspect.Signature, given: Iterable[str]
) -> dict[str, Any]:
    """The op's default, such as its eps, is what it was called with. None leaves the choice to each."""
    by_keyword = {
        name for name, p in theirs.parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    return {
        p.name: p.default
        for p in (ours.parameters.values() if ours else ())
        if p.name in by_keyword - set(given) and p.default is not p.empty and p.default is not None
    }
