"""`sweep`: varies one working call of a kernel until it fails, or the time is up."""

from __future__ import annotations

import cmath
import contextlib
import dataclasses
import functools
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from compmode.capture.call import Target
from compmode.capture.inputs import Inputs
from compmode.capture.placement import Placement
from compmode.compat import dispatch, generators
from compmode.config import sources, values
from compmode.core import tensors, tree
from compmode.errors import CompmodeError, ConfigError, MismatchError
from compmode.frontends import decorators
from compmode.frontends.goldens import Golden
from compmode.judge.case import Finding, NoVerdict, Right, Verdict, Wrong
from compmode.printing import first_line
from compmode.records import Mismatch, Stats
from compmode.reports import terminal
from compmode.reports.summary import count
from compmode.repro.case import Case, NoReproducer, arguments_of
from compmode.session.run import Run
from compmode.session.session import Session
from compmode.shrink.replaying import Attempt, Replayer
from compmode.shrink.shrinking import Search, shapes_of
from compmode.sweeps.variations import GRADIENT_LAYOUTS, Variation, Variations

_REPEATS = 4
_MOST_COMBINED = 1000
_SHRINKING_SHARE = 0.4  # of the time, once there is a failure
_LEAST_SHRINKING = 2.0  # seconds
# A call is left out if its golden is far slower than the others', and its verdict could take the time left.
_SLOW_GOLDEN, _GOLDENS_PER_VERDICT, _QUICK_GOLDEN = 10, 100, 0.02
_KINDS = ("sizes", "dtypes", "values", "layouts")  # in the order in which they are applied


def sweep(
    kernel: Callable[..., Any],
    golden: Golden,
    /,
    *example_args: Any,
    seconds: float = 60,
    seed: int = 0,
    **options: Any,
) -> Run:
    """Checks `kernel` against `golden` on other sizes, layouts, dtypes and values than the example's.

    Its backward is checked too, if an argument requires a gradient. Each failure is shrunk.

    Args:
        example_args: Of a call that works. Bind any keyword arguments with `functools.partial`.
        seconds: About how long it may take.
        options: As for `comparison_mode`.
    """
    __tracebackhide__ = True
    if not callable(kernel):
        raise ConfigError(
            f"sweep takes the kernel first, then its golden, then the arguments; got {kernel!r}"
        )
    try:
        seconds = values.positive(seconds)
    except ConfigError:
        raise ConfigError(f"seconds: expected a positive number, got {seconds!r}") from None
    if isinstance(getattr(kernel, "__self__", None), type) and kernel.__name__ == "apply":
        kernel = kernel.__self__  # type: ignore[attr-defined]  # which has a name of its own
    settings = sources.resolve(options).options
    operation = decorators.described(kernel).with_golden(decorators.require_callable(golden))
    try:
        with dispatch.on_host():
            inputs = Inputs(operation.describe(lambda: None, example_args, {}), Placement())
            arguments = arguments_of(inputs.operands, 2**62)
    except (NoVerdict, NoReproducer) as reason:
        raise ConfigError(f"this call cannot be swept: {reason}") from None
    if not arguments:
        raise ConfigError("sweep needs an example call with at least one tensor")
    slots = inputs.template.filled([tree.Slot(place) for place in range(len(arguments))])
    example = Case(Target(operation.name), arguments, *slots, operation.positional, None)
    wanted = [n for n, x in enumerate(inputs.operands) if getattr(x.value.device, "requires_grad", False)]

    session = Session(dataclasses.replace(settings, levels=("local",), record=()))
    devices = [
        x.device for x in (each.value.device for each in inputs.operands) if isinstance(x, torch.Tensor)
    ]
    with (
        session.closing(),
        generators.RngSnapshot(devices),
        dispatch.apart_from_any_run(),
        terminal.progress("seconds") as progress,
    ):
        _Sweep(session, kernel, golden, example, wanted, seconds, seed).run(progress)
    return session.run


class _Side(NamedTuple):
    """The forward, or the backward."""

    name: str
    replayer: Replayer
    failed: set[tuple[str, str]]  # the families of variations


class _Sweep:
    def __init__(
        self,
        session: Session,
        kernel: Any,
        golden: Golden,
        example: Case,
        wanted: Sequence[int],
        seconds: float,
        seed: int,
    ) -> None:
        self._session, self._example, self._seconds, self._seed = session, example, seconds, seed
        self._start = time.monotonic()
        name, options = example.target.name, session.options
        self._sides = [_Side(name, Replayer(example, kernel, golden, options), set())]
        self._backward = functools.partial(Replayer, example, kernel, golden, options, wanted)
        if wanted:
            self._sides.append(_Side(f"{name}.backward", self._backward(), set()))
        for side in self._sides:
            side.replayer.golden_device = session.golden_device
        self._variations = Variations(example, self._sides[0].replayer.is_valid, seed)
        self._lenient = Replayer(example, *_with_one_non_finite(kernel, golden), options)
        self._passed: dict[Variation, None] = {}
        self._refusals: Counter[str] = Counter()
        self._skipped = self._combined = self._too_slow = 0
        self._least_golden = math.inf  # seconds
        self._pending: list[tuple[_Side, int, Case, Mismatch, str]] = []
        self._bugs: set[object] = set()
        self._slowest: dict[
            tuple[str, str], tuple[int, float]
        ] = {}  # by family: its largest size, and the time

    @property
    def _left(self) -> float:
        return self._seconds - (time.monotonic() - self._start)

    def run(self, progress: Callable[[int, int], None]) -> None:
        __tracebackhide__ = True
        if not self._works_on_the_example(self._sides[0]):
            return
        self._sides[1:] = filter(self._works_on_the_example, self._sides[1:])
        singles = self._variations.singles()
        done = 0
        try:
            self._call_again()
            for side in self._sides[1:]:
                self._lay_out_gradients(side)
            for changes in ([each] for each in singles):
                if self._left <= self._seconds * _SHRINKING_SHARE * bool(self._pending):
                    break
                self._try(changes)
                done += 1
                progress(int(self._seconds - self._left), math.ceil(self._seconds))
            self._shrink_pending()
            for changes in self._combinations():
                self._try(changes)
                self._shrink_pending()
                progress(int(self._seconds - self._left), math.ceil(self._seconds))
        except _DeviceLost:
            for side, number, _, failure, story in self._pending:
                self._report(side, dataclasses.replace(failure, call=number, diagnosis=f"found with {story}"))
            self._session.note("lost", "the sweep stopped, since even the example no longer runs")
        finally:
            self._sum_up(len(singles) - done + self._too_slow)

    def _works_on_the_example(self, side: _Side) -> bool:
        __tracebackhide__ = True
        number = self._session.begin(side.name, "")
        attempt = side.replayer.attempt(self._example)
        if attempt.error is not None:
            raise attempt.error
        if attempt.failure is not None:
            self._fail(side, number, self._example, attempt.failure, "the example itself")
        else:
            assert attempt.verdict is not None
            self._record(side, number, attempt.verdict)
        return isinstance(attempt.verdict, Right)

    def _call_again(self) -> None:
        """For a race; then with other values in the same tensors, for a cache that goes by their address."""
        __tracebackhide__ = True
        side, example = self._sides[0], self._example
        given, all_passed = list(side.replayer.on_device(example)), True
        for turn in range(_REPEATS + 1):
            case = (
                example
                if turn < _REPEATS
                else self._variations.as_structured(self._variations.redrawn(example)) or example
            )
            for old, new in zip(given, side.replayer.on_device(case), strict=True):
                with contextlib.suppress(RuntimeError, TypeError):  # it is broadcast, or cannot be written
                    old[...] = new
            number, attempt = self._session.begin(side.name, ""), side.replayer.attempt(case, given=given)
            if attempt.failure is not None and case is not example and side.replayer.failure(case):
                return  # it is the values, which have their turn later
            if attempt.failure is not None:
                story = "the example, called again" + ", with other values in the same tensors" * (
                    case is not example
                )
                self._fail(side, number, case, attempt.failure, story, may_shrink=case is example)
                return
            if isinstance(attempt.verdict, Right):
                self._record(side, number, attempt.verdict)
            else:
                all_passed = False
        if all_passed:
            self._session.remark("again", "passed: the same call again, and new values in the same tensors")

    def _lay_out_gradients(self, backward: _Side) -> None:
        __tracebackhide__ = True
        passed = []
        for label, layout in GRADIENT_LAYOUTS.items():
            side = backward._replace(replayer=self._backward(gradient_layout=layout))
            number, story = self._session.begin(side.name, ""), f"the output's gradient {label}"
            attempt = side.replayer.attempt(self._example, explains=False)
            if attempt.failure is not None:
                self._pending.append((side, number, self._example, attempt.failure, story))
                return
            if attempt.error is not None:
                self._refused(side, number, attempt.error, story)
            elif isinstance(attempt.verdict, Right):
                self._record(side, number, attempt.verdict)
                passed.append(label)
        if passed:
            self._session.remark("gradient", f"passed, for the output's gradient: {', '.join(passed)}")

    def _combinations(self) -> Iterator[list[Variation]]:
        """Of those that pass alone."""
        rng = random.Random(self._seed)
        for _ in range(_MOST_COMBINED):
            passed = [each for each in self._passed if each.family not in self._sides[0].failed]
            by_kind = [[each for each in passed if each.kind == kind] for kind in _KINDS]
            if self._left <= 0 or not passed:
                return
            chosen = [rng.choice(some) for some in (by_kind[0], *by_kind) if some and rng.random() < 0.6]
            if len({each.family for each in chosen}) == len(chosen) > 1:
                yield chosen

    def _try(self, changes: Sequence[Variation]) -> None:
        __tracebackhide__ = True
        families = {change.family for change in changes}
        if families & self._sides[0].failed:
            return
        if any(map(self._is_too_slow, changes)):
            self._too_slow += len(changes) == 1
            return
        began, case = time.monotonic(), self._example
        for change in changes:
            if (changed := change.apply(case)) is None:
                return
            case = changed
        if (kept := self._variations.as_structured(case)) is None:
            return
        case, golden = kept, time.thread_time()
        if not self._sides[0].replayer.is_valid(case):
            self._skipped += 1
            return
        golden = time.thread_time() - golden
        self._least_golden = min(self._least_golden, golden)
        if golden > max(_SLOW_GOLDEN * self._least_golden, self._left / _GOLDENS_PER_VERDICT, _QUICK_GOLDEN):
            self._too_slow += len(changes) == 1
            return
        for side in self._sides[: None if all(change.is_smooth for change in changes) else 1]:
            if families & side.failed:
                continue
            number, attempt = self._session.begin(side.name, ""), self._attempt(side, case)
            story = ", and ".join(map(str, changes))
            if attempt.failure is not None and _only_spreads(side.replayer, case, attempt.failure):
                self._session.remark(
                    "spreads", f"no failure, but with {story}, NaN reaches further than in the golden"
                )
            elif attempt.failure is not None:
                side.failed.update(families if len(changes) == 1 else sorted(families)[-1:])
                self._pending.append((side, number, case, attempt.failure, story))
                if self._session.options.on_mismatch == "raise":
                    self._shrink_pending()
            elif attempt.error is not None:
                self._refused(side, number, attempt.error, story)
            elif isinstance(attempt.verdict, Right):
                self._record(side, number, attempt.verdict)
                self._combined += len(changes) > 1 and side is self._sides[0]
                for change in changes:
                    self._passed[change] = None
                continue
            else:
                self._skipped += 1
            return
        for change in (change for change in changes if change.kind == "sizes" and len(changes) == 1):
            known = self._slowest.get(change.family, (0, 0.0))
            self._slowest[change.family] = max(known, (int(change.label), time.monotonic() - began))

    def _shrink_pending(self) -> None:
        """Finding comes first, so these wait until each variation has had its turn."""
        __tracebackhide__ = True
        while self._pending:
            self._fail(*self._pending.pop(0))

    def _is_too_slow(self, change: Variation) -> bool:
        size, took = self._slowest.get(change.family, (0, 0.0))
        return (
            bool(size)
            and took * int(change.label) / size > max(self._left, 0) / 2
            and int(change.label) > size
        )

    def _attempt(self, side: _Side, case: Case) -> Attempt:
        attempt = side.replayer.attempt(case, explains=False)
        failure = attempt.failure
        if failure is not None and failure.kind == "structure" and side is self._sides[0]:
            again = self._lenient.attempt(case, explains=False)
            return again if isinstance(again.verdict, Right) else attempt
        return attempt

    def _refused(self, side: _Side, number: int, error: Exception, story: str) -> None:
        __tracebackhide__ = True
        if (text := first_line(error)) not in self._refusals and side.replayer.attempt(self._example).error:
            # As after an illegal address: every later call would raise too, and look like a refusal.
            facts = (
                side.name,
                "local",
                "crash",
                "",
                0,
                number,
                False,
                f"it raised {text}",
                f"found with {story}",
            )
            self._report(side, Mismatch(*facts, Stats(), self._session.location.stack()))
            raise _DeviceLost
        self._refusals[text] += 1

    def _fail(
        self, side: _Side, number: int, case: Case, failure: Mismatch, story: str, may_shrink: bool = True
    ) -> None:
        __tracebackhide__ = True
        lines, bug = [f"found with {story}"], (side.name, story)
        reproducers = self._session.reporting.reproducers
        try:
            if not may_shrink:
                raise CompmodeError("it needs the call before it, so it has no reproducer")
            seconds = max(_LEAST_SHRINKING, self._left / (1 + len(self._pending)))
            search = Search(case, side.replayer, seconds)
            search.shrink()
            triggers = search.triggers()
            bug = (side.name, "; ".join(triggers)) if triggers else bug
            if bug in self._bugs:
                return
            failure = search.last_failure(reproducers and reproducers.anew()) or failure
            lines += [
                f"shrunk to {shapes_of(search.case)}",
                *search.notes,
                *(f"it fails {each}" for each in triggers),
            ]
        except CompmodeError as reason:
            lines.append(str(reason))
        self._bugs.add(bug)
        if reproducers is not None and may_shrink and not failure.reproducer:
            self._session.note(
                "reproducer", "a reproducer needs a kernel and a golden that can be imported by name"
            )
        diagnosis = "\n  ".join(filter(None, (failure.diagnosis, *lines)))
        self._report(side, dataclasses.replace(failure, call=number, diagnosis=diagnosis))

    def _report(self, side: _Side, failure: Mismatch) -> None:
        __tracebackhide__ = True
        self._record(
            side, failure.call, Wrong(Finding(failure.kind, failure.detail, failure.stats)), [failure]
        )
        if self._session.options.on_mismatch == "raise":
            raise MismatchError(failure) from None

    def _record(self, side: _Side, number: int, verdict: Verdict, failures: Sequence[Mismatch] = ()) -> None:
        if isinstance(verdict, Right) and side.name.endswith(".backward"):
            verdict = Right(verdict.imprecise)  # autograd's own rounding is no known deviation
        self._session.log.start_anew()
        self._session.record(
            side.name, "", number, self._session.selection.choose(side.name, ""), verdict, failures
        )

    def _sum_up(self, untried: int) -> None:
        remark = self._session.remark
        labels: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for each in self._passed:
            labels[each.kind, each.subject].append(each.label)
        subjects: defaultdict[str, list[str]] = defaultdict(list)
        for kind, subject in sorted(labels, key=lambda key: _KINDS.index(key[0])):
            listed = sorted(labels[kind, subject], key=int) if kind == "sizes" else labels[kind, subject]
            subjects[", ".join(listed)].append(subject)
        for text, alike in subjects.items():
            remark(text, f"passed, for {' and '.join(alike)}: {text}")
        said = [count(self._combined, "combination") + " of those passed"]
        said += [f"{count(self._skipped, 'call')} that the golden rejects were skipped"] * bool(self._skipped)
        said += [f"there was no time for {count(untried, 'variation')}"] * bool(untried)
        remark("covered", "; ".join(said))
        if (self._skipped or self._refusals) and not (self._passed or self._session.tally.totals):
            self._session.unseen(self._sides[0].name, "no variation of the example could be checked")
        for text, number in self._refusals.most_common(5):
            remark(text, f"the kernel refused {count(number, 'call')}: {text}")


class _DeviceLost(Exception):
    pass


def _only_spreads(replayer: Replayer, case: Case, failure: Mismatch) -> bool:
    """A mask that multiplies lets NaN and infinity through. That is a bug where they are the mask."""
    actual = failure.stats.actual
    if failure.kind != "structure" or actual is None or cmath.isfinite(actual):
        return False
    given = [a.values.float() for a in case.arguments if a.values.is_floating_point()]
    if any(bool((x.isnan() | x.isposinf()).any()) for x in given):
        return True
    goldens = (x for _, x in tree.leaves(replayer.on_cpu(case), torch.is_tensor) if tensors.is_float(x))
    return any(bool(x.isinf().any()) for x in given) and not all(bool(x.isfinite().all()) for x in goldens)


def _with_one_non_finite(kernel: Any, golden: Golden) -> tuple[Any, Golden]:
    """Right algebras agree on where a result is not finite, but not on whether it is NaN or an infinity."""

    def folded(function: Any) -> Any:
        def fold(_: object, x: Any) -> Any:
            return x.masked_fill(x.isinf(), math.nan) if tensors.is_float(x) else x

        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return tree.replace(decorators.entry_of(function)(*args, **kwargs), torch.is_tensor, fold)

        return call

    return folded(kernel), folded(golden)
