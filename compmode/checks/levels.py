"""The check of one captured call at both levels, and what becomes of its outputs' shadows."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from compmode.checks import inner_overflow, local_level, non_finite, products
from compmode.checks.captured import CapturedCall, History, merged
from compmode.checks.global_level import GlobalLevel, Outcome
from compmode.checks.local_level import Local
from compmode.checks.runner import Goldens, Runner, Widen, WrongStructure
from compmode.compat import dispatch
from compmode.core import tensors
from compmode.judge import drift
from compmode.judge.case import Finding, NoVerdict, Right, Unchecked, Verdict, Wrong
from compmode.records import call_name


class Policy(NamedTuple):
    """What a run's options say about one call."""

    levels: Collection[str] = ("local",)
    max_drift: float | None = None
    known: float | None = None  # the bound of an accepted deviation
    restarts: str = ""  # if set, why its results are judged locally and then reseeded
    measures: bool = False  # a report wants the errors of calls that pass
    checksums: bool = False  # they may stand for the local golden of a large product
    fed_non_finite: bool = False  # an input holds a NaN or an overflow that the run traces to an earlier op


_LOCAL = Policy()
BLOWN_UP = Unchecked("it is far from its golden, but its inputs have grown too large for its arithmetic")


class Check:
    def __init__(self, call: CapturedCall, policy: Policy = _LOCAL, widen: Widen | None = None) -> None:
        self.runner = Runner(call, widen)
        self.outcomes: dict[int, Outcome] = {}  # by the output's place; a culprit's come from `carry_on`
        self.repacked: dict[int, int] = {}
        self.figures: dict[str, float] = {}
        self.is_culprit = False  # it is wrong by itself, not only far from the golden run
        self.past = merged(x.history for x in call.inputs)
        self._call, self._policy, self._widen = call, policy, widen
        self._name = call_name(call.name, call.module, call.number)
        self._local: Local | None = None

    @property
    def local(self) -> Local:
        if self._local is None:
            self._local = local = self._by_checksums() or local_level.judge(self.runner)
            is_misplaced = isinstance(local.verdict, Wrong) and local.verdict.finding.cause == "nan"
            if is_misplaced and self._policy.fed_non_finite:
                self._local = non_finite.apart_from_spread(self.runner, local)
        return self._local

    @property
    def compared(self) -> Collection[int]:
        """The places of the outputs that have had a golden. Any other may be junk."""
        goldens = self._local and self._local.goldens
        return (goldens.results if goldens else self.outcomes).keys() & self.runner.values.keys()

    def _by_checksums(self) -> Local | None:
        levels = self._policy.levels
        if not self._policy.checksums or "local" not in levels:
            return None
        if "global" in levels and all(x.shadow is None for x in self._call.inputs):
            return None  # one golden serves both levels
        try:
            sample = products.passing_sample(self.runner)
        except Exception as error:  # the full check meets it again, and says what it means
            dispatch.recover(error)
            return None
        return None if sample is None else Local(Right(), pairs=[sample], by_checksums=True)

    def verdict(self) -> Verdict:
        policy = self._policy
        try:
            if self._call.damage is not None:
                return self._damaged(self._call.damage)
            if "local" in policy.levels or policy.restarts or self._call.variants[0].resolve:
                return self._locally(policy.restarts)
            self.past = self.past._replace(unjudged=True)
            return self._globally(None)
        except NoVerdict as reason:
            dispatch.recover(reason)
            return Unchecked(str(reason), reason.__cause__)

    def _damaged(self, damage: Finding) -> Wrong:
        try:
            self._local = self.local
        except NoVerdict:
            self._local = Local(Right())
        self.is_culprit = True
        return Wrong(damage)

    def _locally(self, restarts: str) -> Verdict:
        local, levels = self.local, self._policy.levels
        self.repacked |= local.goldens.repacked if local.goldens else {}
        if self._policy.measures and local.pairs:
            self.figures["local"] = max(drift.measure(pair) for pair in local.pairs)
            self.figures["ulp"] = max(pair.arithmetic.narrowest.eps for pair in local.pairs)
        if isinstance(local.verdict, Wrong):
            finding = local.verdict.finding
            place, bad = self.runner.place_of(finding.stats.output), finding.bad
            if (
                bad is not None
                and not local.by_user_checker
                and inner_overflow.explains(self.runner, place, bad)
            ):
                return BLOWN_UP
            return self._unless_known(finding) or self._culprit(finding)
        if "global" not in levels:
            return local.verdict
        if not (local.by_checksums or (local.goldens and local.goldens.variant is self._call.variants[0])):
            restarts = restarts or "where the golden depends on the device's dtype or choices"
        if restarts:
            return self._reseeded(restarts, local.verdict)
        if "local" not in levels:
            self.past = self.past._replace(unjudged=True)
        return self._globally(local)

    def _culprit(self, finding: Finding) -> Wrong:
        known, self.is_culprit = self._policy.known, True
        if known is not None and finding.kind == "value":
            finding = dataclasses.replace(finding, detail=f"{finding.detail}, worse than the known {known:g}")
        return Wrong(finding, "local" if "local" in self._policy.levels else "global")

    def _unless_known(self, finding: Finding) -> Right | Wrong | None:
        known = self._policy.known
        if known is None or not local_level.is_within(self.runner, self.local, finding, known):
            return None
        return self._reseeded("after a known deviation", Right(known=True))

    def _global_goldens(self, local: Goldens | None) -> Goldens:
        variant = self._call.variants[0]
        if any(x.shadow is not None for x in self._call.inputs):
            return self.runner.global_(variant)
        return local or self.runner.local(variant)

    def _globally(self, local: Local | None) -> Verdict:
        try:
            goldens = self._global_goldens(local.goldens if local else None)
            if local is None and (not goldens.results or local_level.check_structure(self.runner, goldens)):
                raise WrongStructure
        except (NoVerdict, WrongStructure):
            # Without a local verdict yet, this may be the op's own fault; with one, the drift is to blame.
            why = "where the golden failed"
            return self._locally(why) if local is None else self._reseeded(why, local.verdict)
        self.repacked |= goldens.repacked
        level = GlobalLevel(
            self.runner, goldens, self.past, self._name, self._policy.max_drift, self._is_right
        )
        followed = local.followed if local else frozenset()
        outcomes = self.outcomes = {
            place: level.outcome(place) for place in goldens.results if place not in followed
        }
        self.figures["drift"] = max(((o.drifted or o.history).drift for o in outcomes.values()), default=0.0)
        finding = next(filter(None, (outcome.finding for outcome in outcomes.values())), None)
        if finding is None:
            return local.verdict if local else Right()
        asked = self._local.verdict if local is None and self._local else None
        if isinstance(asked, Right) and asked.overruled:
            return self._locally("where the golden failed")
        if local is None and (known := self._unless_known(finding)):
            return known
        for outcome in outcomes.values():
            outcome.history = self.blamed(outcome.history)
        return Wrong(finding, "global")

    def _is_right(self) -> bool:
        return isinstance(self.local.verdict, Right)

    def carry_on(self, repaired: CapturedCall | None) -> None:
        """After a culprit the shadows go on from the golden, so that the damage can be followed."""
        blamed = set() if repaired else local_level.wrong_outputs(self.runner, self.local)
        runner = self.runner = Runner(repaired, self._widen) if repaired else self.runner
        results = {}
        # A wrong view lies in its base's storage, whose shadow must stay as it is.
        if "global" in self._policy.levels and not (self._call.variants[0].resolve or self._call.is_view):
            try:
                results = self._global_goldens(self.local.goldens).results
            except (NoVerdict, WrongStructure):
                results = {}
        for place, value in runner.values.items():
            golden = results.get(place)
            if golden is not None and (
                golden.shape != value.host.shape or not tensors.is_inexact(value.host.dtype)
            ):
                golden = None
            if golden is not None and self._policy.measures:
                self.figures["drift"] = max(
                    self.figures.get("drift", 0.0), drift.measure(runner.pair(place, golden))
                )
            past = merged((self.past, History(value.arithmetic.narrowest)))
            self.outcomes[place] = Outcome(golden, self.blamed(past) if place in blamed else past)

    def blamed(self, past: History) -> History:
        return past._replace(culprit=past.culprit or self._name)

    def _reseeded(self, why: str, verdict: Right | Wrong) -> Right | Wrong:
        self.outcomes = {
            place: Outcome(None, self.past.reseeded(), reseeded=why) for place in self.runner.values
        }
        return verdict
