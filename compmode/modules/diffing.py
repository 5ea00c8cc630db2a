"""`compmode diff --values`: where two recorded runs part.

With no golden, a difference is held against those that fed it. Each tensor has an owner, the pair whose own
code made it: an inner module's input is made by the module around it, and in backward all runs the other way.
"""

from __future__ import annotations

import difflib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from traceback import StackSummary
from typing import NamedTuple, cast

from compmode.core import formats
from compmode.modules import pairing, recorded
from compmode.modules.calls import NEAR, Layout, ModuleCall, folded, links
from compmode.modules.pairing import Pair
from compmode.modules.recorded import Gap, Recorded, Recording, Seen
from compmode.printing import figure
from compmode.records import CallRecord, Mismatch, Stats
from compmode.reports.recorder import Recorder
from compmode.reports.store.connection import ReportError
from compmode.reports.summary import count
from compmode.reports.tally import Tally

# docs/layers.md gives the reasons.
_GAIN, _KINKS = 10.0, 2.0
_NARROW_ULPS, _WIDE_ULPS = 3, 128
_MOST_LISTED = 10
_ONE_SWAP = 2
_FURTHER = 1.8


@dataclass(eq=False)
class Event:
    """One tensor in both runs."""

    pair: Pair
    label: str
    ours: Seen
    gap: Gap | None
    is_gradient: bool = False
    allowed: float = 0.0
    fed: float = 0.0  # the largest difference that its owner was given
    is_beyond: bool = False
    moved: tuple[float, float] = (0.0, 0.0)  # weights, since their first call: in A and in B
    is_update: bool = False  # weights that an optimizer may have changed

    @property
    def is_weight(self) -> bool:
        return self.label == "weights"

    @property
    def enters(self) -> bool:
        """Whether it goes into its pair, and so was made by the one around that."""
        return not self.is_weight and self.label.startswith("output") == self.is_gradient

    @property
    def owner(self) -> Pair | None:
        return self.pair.outer if self.enters else self.pair

    @property
    def distance(self) -> float:
        return self.gap.distance if self.gap else 0.0

    @property
    def place(self) -> str:
        step = cast(Recorded, self.pair.ours).step
        owner = self.owner.ours.name if self.owner else "the code outside the recorded modules"
        return f"{owner} ({'backward, ' * self.is_gradient}step {step})"

    @property
    def what(self) -> str:
        return f"{'the gradient of ' * self.is_gradient}{self.label} of {self.pair.ours.name}"

    def __str__(self) -> str:
        return f"{self.place}: {self.what} differs by {figure(self.distance)}"


class _Linked(NamedTuple):
    label: str
    other: str
    layout: Layout | None


@dataclass
class ValuesDiff:
    events: list[Event] = field(default_factory=list)
    pairs: int = 0
    renamed: list[str] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)  # with no partner, inside a pair
    uncompared: list[str] = field(default_factory=list)
    made_up_for: list[str] = field(default_factory=list)

    @property
    def beyond(self) -> list[Event]:
        return [event for event in self.events if event.is_beyond]

    @property
    def exit_status(self) -> int:
        return 1 if self.beyond else 2 if self.uncompared or not self.events else 0

    def lines(self) -> Iterator[str]:
        first = next((event for event in self.events if event.gap and not event.gap.same_bits), None)
        agree = "agree within rounding" if first or self.covered else "have the same bits"
        verdict = (f"the runs {agree}", "THE RUNS DIFFER", "INCOMPLETE: what could be compared agrees")
        compared = count(sum(event.gap is not None for event in self.events), "tensor")
        calls = count(self.pairs, "module call")
        yield f"compmode: {verdict[self.exit_status]}. {compared} compared in {calls}"
        if first is not None:
            yield f"bits first differ in {first}"
        for event in self.beyond[:1]:
            yield f"first beyond rounding in {event}"
            yield f"  {_why(event)}"
        later = folded(event.place.partition(" (")[0] for event in self.beyond[1:])
        for title, rows in (
            ("beyond rounding later", later),
            ("not compared", folded(self.uncompared)),
            ("not alike, but the module around them agrees", folded(self.made_up_for)),
            ("no partner, so compared only with the module around them", folded(self.covered)),
            ("paired", folded(self.renamed)),
        ):
            more = f"; and {len(rows) - _MOST_LISTED} more" if rows[_MOST_LISTED:] else ""
            yield from [f"{title}: {'; '.join(rows[:_MOST_LISTED])}{more}"] if rows else []


def _why(event: Event) -> str:
    if event.is_update:
        a, b = map(figure, event.moved)
        return f"they have moved by {a} in A and {b} in B, though their gradients agree: the updates differ"
    said = f"what it was given differs by {figure(event.fed)}, which explains up to {figure(event.allowed)}"
    if event.gap and event.gap.adds_up:
        said += ". The ranks' values add up to the other run's: an all-reduce is missing here, or just after"
    return said


def compare(first: Recording, second: Recording) -> ValuesDiff:
    diff = ValuesDiff()
    diff.uncompared += [
        f"in {letter}, {gap}" for letter, run in zip("AB", (first, second), strict=True) for gap in run.gaps
    ]
    theirs, ours = _by_top(first.calls), _by_top(second.calls)
    firsts: dict[tuple[str, str], Pair] = {}
    for mine, yours in _aligned(ours, theirs):
        if not (mine and yours):
            top = (mine or yours)[0]
            diff.uncompared.append(f"{top.name} in step {top.step} is only in {'AB'[bool(mine)]}")
            continue
        pairs = list(pairing.paired(mine, yours).innermost_first())
        taken = {call for pair in pairs for call in (pair.ours, pair.theirs)}
        diff.pairs += len(pairs)
        diff.renamed += [
            f"{p.theirs.name} = {p.ours.name}" for p in pairs if p.ours.bare_path != p.theirs.bare_path
        ]
        for letter, calls in (("A", yours), ("B", mine)):
            diff.covered += [f"{c.name} in {letter}" for c in calls if c not in taken and not c.is_idle]
        is_batch_split = any(
            e.gap and e.gap.is_split for e in _events(pairs[-1], False, ValuesDiff()) if e.enters
        )
        for pair in pairs:
            then = firsts.setdefault((pair.ours.path, pair.theirs.path), pair)
            for event in _events(pair, is_batch_split, diff):
                if event.is_weight and not event.is_gradient and event.distance:
                    event.moved = _moved(pair, pair.theirs, then.theirs), _moved(pair, pair.ours, then.ours)
                diff.events.append(event)
    diff.events = _in_order(diff.events)
    _judge(diff)
    return diff


def _by_top(calls: Sequence[Recorded]) -> list[list[Recorded]]:
    groups: dict[Recorded, list[Recorded]] = {}
    for call in calls:
        top = call
        while top.parent is not None:
            top = cast(Recorded, top.parent)
        if top.end:
            groups.setdefault(top, []).append(call)
    return list(groups.values())


def _aligned(
    ours: list[list[Recorded]], theirs: list[list[Recorded]]
) -> Iterator[tuple[list[Recorded], list[Recorded]]]:
    """One run may call a module, such as a loss, where the other has a function."""
    sizes = ([(calls[0].path, calls[0].size) for calls in side] for side in (ours, theirs))
    for _, a, b, c, d in difflib.SequenceMatcher(None, *sizes, autojunk=False).get_opcodes():  # type: ignore[call-overload]
        for n in range(max(b - a, d - c)):
            yield ours[a + n] if a + n < b else [], theirs[c + n] if c + n < d else []


def _linked(ours: Recorded, theirs: Recorded) -> Iterator[_Linked]:
    for mine, yours in ((ours.inputs, theirs.inputs), (ours.outputs, theirs.outputs)):
        if mine.keys() == yours.keys() and (
            ours.bare_path == theirs.bare_path or all(mine[x].shape == yours[x].shape for x in mine)
        ):
            yield from (_Linked(label, label, None) for label in mine)
            continue
        # A name means the same in both runs, but an optional value shifts the places after it.
        for n, link in enumerate(links(mine, yours, ours.bare_path == theirs.bare_path)):
            other = next(label for label, x in yours.items() if x is link.theirs)
            if not n or link.distance < NEAR or (other == link.label and "'" in other):
                yield _Linked(link.label, other, link.layout)


def _weights(ours: Recorded, theirs: Recorded) -> list[_Linked]:
    """Its own are told apart by their order, and those of children that were not called by their names."""
    mine, yours = ([x for x in c.seen if x not in c.inputs and x not in c.outputs] for c in (ours, theirs))
    own = zip(*([x for x in side if "." not in x] for side in (mine, yours)), strict=False)
    return [
        _Linked(a, b, None)
        for a, b in (*own, *((x, x) for x in mine if "." in x and x in yours))
        # One of another shape may lie another way.
        if ours.bare_path == theirs.bare_path or ours.seen[a].like.shape == theirs.seen[b].like.shape
    ]


def _events(pair: Pair, is_batch_split: bool, diff: ValuesDiff) -> list[Event]:
    ours, theirs = cast(Recorded, pair.ours), cast(Recorded, pair.theirs)
    linked, weights, uncompared = list(_linked(ours, theirs)), _weights(ours, theirs), diff.uncompared
    for letter, call, taken in (
        ("A", theirs, {x.other for x in (*linked, *weights)}),
        ("B", ours, {x.label for x in (*linked, *weights)}),
    ):
        for label in (x for x in call.seen if x not in taken and x not in call.inputs):
            is_result = pair.outer is None and label in call.outputs
            (uncompared if is_result else diff.covered).append(f"{label} of {call.name} in {letter}")
    events = [
        Event(
            pair,
            x.label,
            ours.seen[x.label],
            recorded.gap(ours.seen[x.label], theirs.seen[x.other], x.layout),
        )
        for x in linked
    ]
    events += _together(
        pair,
        [(ours.seen[x.label], recorded.gap(ours.seen[x.label], theirs.seen[x.other])) for x in weights],
        False,
    )
    of_weights = defaultdict(list)
    for link in (*linked, *weights):
        turns = (
            {n for label, n in call.gradients if label == name}
            for call, name in ((ours, link.label), (theirs, link.other))
        )
        mine, yours = turns
        if mine != yours and (pair.outer is None or link in weights):
            uncompared.append(f"only one run has a gradient of {link.label} of {ours.name}")
        for n in sorted(mine & yours):
            seen = ours.gradients[link.label, n]
            gap = recorded.gap(seen, theirs.gradients[link.other, n], link.layout, is_batch_split)
            if link in weights:
                of_weights[n].append((seen, gap))
            else:
                events.append(Event(pair, link.label, seen, gap, is_gradient=True))
    for found in of_weights.values():
        events += _together(pair, found, True)
    uncompared += [event.what for event in events if event.gap is None]
    return events


def _moved(pair: Pair, now: ModuleCall, then: ModuleCall) -> float:
    """How far one run's own weights have come. Noise may turn Adam's steps, but does not lengthen them."""
    new, old = cast(Recorded, now).seen, cast(Recorded, then).seen
    labels = (x for x in new if x in old and x not in now.inputs and x not in now.outputs)
    found = _together(pair, [(new[x], recorded.gap(old[x], new[x])) for x in labels], False)
    return found[0].distance if found else 0.0


def _together(pair: Pair, found: Sequence[tuple[Seen, Gap | None]], is_gradient: bool) -> list[Event]:
    """A module's weights count as one tensor, since a bias, or its gradient, may be nothing but noise."""
    if not found:
        return []
    gaps, gap = [gap for _, gap in found if gap is not None], None
    if len(gaps) == len(found):
        norm = math.hypot(*(gap.norm for gap in gaps))
        apart = math.hypot(*(gap.distance * gap.norm for gap in gaps))
        distance = apart / norm if norm else max(gap.distance for gap in gaps)
        gap = Gap(
            distance,
            norm,
            formats.narrowest(gap.format for gap in gaps),
            all(gap.same_bits for gap in gaps),
            any(gap.adds_up for gap in gaps),
            any(gap.is_split for gap in gaps),
        )
    return [
        Event(pair, "weights", max((seen for seen, _ in found), key=lambda seen: seen.tick), gap, is_gradient)
    ]


def _in_order(events: Sequence[Event]) -> list[Event]:
    """A tensor's gradient comes to all its hooks at once: the innermost module that took it made it."""
    ordered, keys = sorted(events, key=lambda event: event.ours.tick), {}
    tick, last = 0, None
    for event in ordered:
        same = event.is_gradient and (event.ours.pieces[0] and event.ours.pieces[0].facts["hash"])
        tick, last = tick if same and same == last else event.ours.tick, same
        keys[event] = (
            (tick, event.enters, -event.pair.ours.start * (not event.enters)) if same else (tick, False, 0)
        )
    return sorted(ordered, key=keys.__getitem__)


def _judge(diff: ValuesDiff) -> None:
    fed: defaultdict[Pair | None, float] = defaultdict(float)
    forward: defaultdict[Pair | None, float] = defaultdict(float)
    coarsest: defaultdict[Pair | None, formats.Format] = defaultdict(lambda: formats.FLOAT64)
    leaving = defaultdict(list)
    may_have_trained = has_noise = False
    is_noise: set[str] = set()  # modules whose weights' gradients were mostly that
    for event in diff.events:
        owner, pair = event.owner, event.pair
        for each in (pair, pair.outer):
            coarsest[each] = formats.narrowest(
                (coarsest[each], event.gap.format if event.gap else formats.EXACT)
            )
        format = formats.narrowest((coarsest[owner], coarsest[pair]))
        # A gradient is the sum over all that took the tensor, some of which lie outside its owner.
        event.fed = max(fed[owner], fed[owner.outer] if owner and event.is_gradient else 0.0)
        event.allowed = _GAIN * event.fed + format.eps * (
            _NARROW_ULPS if format.bits < formats.FLOAT32.bits else _WIDE_ULPS
        )
        if event.is_gradient:  # a share of the values, as large as their difference, crosses a kink
            event.allowed += _KINKS * math.sqrt(forward[owner])
        may_have_trained |= event.is_gradient
        event.is_update = event.is_weight and not event.is_gradient and may_have_trained
        event.is_beyond = event.distance > event.allowed and not _is_fork(event)
        if event.is_update and has_noise:  # which Adam amplifies
            event.is_beyond &= pair.ours.path not in is_noise and _moved_further(event)
        has_noise |= not (event.gap and event.gap.same_bits)
        if event.is_weight and event.is_gradient and (event.gap is None or event.distance > NEAR):
            is_noise.add(pair.ours.path)
        if not event.is_gradient or not event.is_weight:
            taker = pair if event.enters or event.is_weight else pair.outer
            fed[taker] = max(fed[taker], event.distance)
            forward[taker] = forward[taker] if event.is_gradient else fed[taker]
        if not (event.enters or event.is_weight):
            leaving[pair, event.is_gradient].append(event)
    for event in diff.beyond:
        around = event.pair.outer
        after = [each.distance for each in leaving[around, event.is_gradient] if each.gap] if around else []
        # Such as a partial sum that the module around it reduces, or rows that it takes in another order
        if (
            event.distance > NEAR
            and after
            and max(after) <= event.allowed
            and not (event.is_weight and event.is_gradient)
        ):
            event.is_beyond = False
            diff.made_up_for.append(event.what)
    far = (e for e in diff.events if e.is_beyond or (e.distance > NEAR and e.what not in diff.made_up_for))
    if (first := next(far, None)) and not first.is_beyond:
        diff.uncompared.append(f"the runs have drifted too far apart to judge from {first}")


def _moved_further(event: Event) -> bool:
    """A rank's slice of the weights need not move as far as the whole."""
    is_whole = event.gap is not None and not event.gap.is_split
    return is_whole and max(event.moved) > _FURTHER * min(event.moved) + event.allowed


def _is_fork(event: Event) -> bool:
    """Floats that differ a little can tip a few close choices."""
    if not event.fed or event.gap is None or (event.ours.format.bits and event.gap.unequal is None):
        return False
    unequal, total = event.gap.unequal or (0, 0)
    return unequal <= max(_ONE_SWAP, _KINKS * math.sqrt(event.fed) * total)


def write_report(diff: ValuesDiff, folder: Path, names: str) -> Path | None:
    """As a run, so that it has the page of one. Returns the path of that."""
    problems: list[str] = []
    recorder, tally = Recorder(folder, {"values": names}, problems.append), Tally()
    for number, event in enumerate(diff.events, 1):
        call = cast(Recorded, (event.owner or event.pair).ours)
        op = call.kind + ".backward" * event.is_gradient
        if event.gap is None:
            continue
        tally.checked += 1
        status = "culprit" if event.is_beyond else "ok"
        recorder.end(
            CallRecord(
                number, op, call.path, call.step, status, event.distance, None, event.gap.format.eps or None
            )
        )
        if event.is_beyond:
            detail = f"{event.what} differs by {figure(event.distance)}"
            facts = op, "local", "value", call.path, call.step, number, False, detail, _why(event)
            tally.add_mismatch(mismatch := Mismatch(*facts, Stats(rel_l2=event.distance), StackSummary()))
            recorder.mismatch(mismatch)
    for row in folded(diff.uncompared):
        tally.add_unchecked(row, "it could not be compared")
    lines = list(diff.lines())
    tally.notes = {line: line for line in lines[1:] if not line.startswith(("first beyond", " "))}
    page = recorder.close(tally, "\n  ".join(lines))
    for problem in problems:
        raise ReportError(problem)
    return page
