"""The checking of one call, from its inputs to its shadows."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from compmode import tensors
from compmode.engine import (
    corruption,
    global_level,
    history,
    local_level,
    margins,
    outputs,
    repairing,
    routine,
    stand_ins,
    storing,
)
from compmode.engine.call import AFTER_OPTIMIZER, Call, RunFailed
from compmode.engine.evaluation import Evaluation, Goldens
from compmode.engine.failures import Failures
from compmode.engine.global_level import GlobalLevel, Outcome
from compmode.engine.history import History
from compmode.engine.inputs import Inputs
from compmode.engine.local_level import Local
from compmode.engine.location import Site
from compmode.engine.outputs import WrongStructure
from compmode.engine.selection import Choice
from compmode.engine.shadows import Corruption
from compmode.engine.values import Value
from compmode.judge import drift
from compmode.judge.case import Finding, NoVerdict, Verdict
from compmode.records import CallRecord, Mismatch
from compmode.reports.messages import call_name

if TYPE_CHECKING:
    from compmode.engine.session import Session


class Inspection:
    def __init__(self, session: Session, call: Call, choice: Choice, site: Site, number: int) -> None:
        self.call = call
        self.choice = choice
        self.mismatches: list[Mismatch] = []
        self._session = session
        self._site = site
        self.number = number
        self.result: Any = None  # what to hand on: the device's result, unless it is repaired
        self.inner_writes: list[Any] = []
        self._accepted = False
        self._judged: Local | None = None
        self._figures: dict[str, float] = {}
        self._name = call_name(call.name, site.module, number)
        self._checker = choice.checker if choice.has_checker and call.checker is None else call.checker

    @property
    def _failures(self) -> Failures:
        return Failures(self._session, self.call.name, self._site, self.number)

    def prepare(self, before: dict[int, Value] | None = None) -> None:
        """Before the op runs; or after, given what its tensors held `before`."""
        self._inputs, shadows = Inputs(self.call, before), self._session.shadows
        pasts = []
        for operand in self._inputs.operands:
            change = shadows.attach(operand, self._name)
            if change is not None:
                self._corrupted(change)
            pasts.append(operand.history)
        self._inputs.margins = margins.around_writes(self.call, self._inputs, shadows)
        self._past = history.merge(pasts)

    def finish(self, result: Any, routine_key: Hashable | None) -> None:
        """After it has run. If it passes, later calls with that key can take the short way."""
        call, session = self.call, self._session
        self._look_at(result)
        restarts = bool(call.restarts_drift) or session.location.in_optimizer()
        damage = corruption.damaged_input(self._evaluation) or margins.overrun(self._inputs)
        self._damaged = damage is not None
        damage = damage or corruption.stray_write(self._inputs, self.inner_writes, session.shadows)
        if damage is not None:
            outcomes = self._culprit(damage, self._local_if_any(), "local")
        elif "local" in session.options.levels or restarts or call.readings[0].settle:
            outcomes = self._judged_locally(restarts)
        else:
            self._past = self._past._replace(unjudged=True)
            outcomes = self._judged_globally(None)
        spoilt = self._blamed(self._past) if self._damaged else None
        storing.store(session.shadows, self._evaluation, outcomes, self._past, self._name, spoilt)
        session.shadows.end_call()
        if routine_key is not None and not self.mismatches and self._local.goldens is not None:
            routine.learn(routine_key, self._evaluation, self._local.goldens)

    def gave_nothing(self, failure: RunFailed) -> NoVerdict | None:
        """In place of `finish`. Returns the reason if this leaves the call unchecked."""
        if failure.excuse:
            return NoVerdict(failure.excuse)
        self.mismatches.append(self._failures.without_result(self.call, failure, self._is_downstream()))
        return None

    def _look_at(self, result: Any) -> None:
        call, self.result = self.call, result
        found = outputs.collect(call.comparable(result) if call.comparable else result, self._inputs)
        declared = self.choice.precision or call.precision
        self._evaluation = Evaluation(call, self._inputs, found, declared, self._session.shadows)

    def record(self, failure: NoVerdict | None) -> CallRecord:
        levels = {mismatch.level for mismatch in self.mismatches}
        passed = "unchecked" if failure else "known" if self._accepted else "ok"
        status = "culprit" if "local" in levels else "drifted" if levels else passed
        site, step = self._site, self._session.location.step
        local, drifted, step_size = map(self._figures.get, ("local", "drift", "step"))
        reason = str(failure or "")
        return CallRecord(
            self.number, self.call.name, site.module, step, status, local, drifted, step_size, reason
        )

    def _local_if_any(self) -> Local:
        try:
            return self._local
        except NoVerdict:
            return Local(Verdict())

    @property
    def _local(self) -> Local:
        if self._judged is None:
            self._judged = local_level.judge(self._evaluation, self._checker, self._site.module)
        return self._judged

    def _judged_locally(self, restarts: bool) -> dict[int, Outcome]:
        local, session = self._local, self._session
        finding = local.verdict.finding
        self._remember_repacked(local.goldens)
        if session.reporting.is_on and local.pairs:
            self._figures["local"] = max(drift.measure(pair) for pair in local.pairs)
            self._figures["step"] = max(pair.arithmetic.narrowest.eps for pair in local.pairs)
        if self._accepts(finding):
            return self._reseeded("after a known deviation")
        if finding is not None:
            return self._culprit(finding, local, "local" if "local" in session.options.levels else "global")
        if local.overruled:
            session.note(
                f"overruled: {self.call.name}",
                f"{self._name} differs from its golden, but passes as it agrees with that {local.overruled}",
            )
        if local.verdict.one_sided:
            session.note(
                "one-sided",
                f"{self._name} passes, but its error is one-sided: it truncates rather than rounds",
            )
        if "global" not in session.options.levels:
            return {}
        if restarts:
            return self._reseeded(self.call.restarts_drift or AFTER_OPTIMIZER)
        if local.goldens is None or local.goldens.reading is not self.call.readings[0]:
            return self._reseeded("where the golden depends on the device's dtype or choices")
        if "local" not in session.options.levels:
            self._past = self._past._replace(unjudged=True)
        return self._judged_globally(local)

    def _global_goldens(self, local: Goldens | None) -> Goldens:
        reading = self.call.readings[0]
        if any(operand.shadow is not None for operand in self._inputs.operands):
            return self._evaluation.global_(reading)
        return local or self._evaluation.local(reading)

    def _judged_globally(self, local: Local | None) -> dict[int, Outcome]:
        session = self._session
        try:
            goldens = self._global_goldens(local.goldens if local else None)
            if local is None and (
                not goldens.results or local_level.check_structure(self._evaluation, goldens)
            ):
                raise WrongStructure
        except (NoVerdict, WrongStructure):
            # Without a local verdict yet, this may be the op's own fault; with one, the drift is to blame.
            return (
                self._judged_locally(restarts=True)
                if local is None
                else self._reseeded("where the golden failed")
            )
        self._remember_repacked(goldens)
        level = GlobalLevel(
            self._evaluation,
            goldens,
            self._past,
            self._name,
            self._site.module,
            self._checker,
            session.options.max_drift,
            locally_right=lambda: self._local.verdict.finding is None,
        )
        followed = local.followed if local else frozenset()
        outcomes = {place: level.outcome(place) for place in goldens.results if place not in followed}
        self._figures["drift"] = max(((o.drifted or o.history).drift for o in outcomes.values()), default=0.0)
        finding = next(filter(None, (outcome.finding for outcome in outcomes.values())), None)
        if local is None and finding is not None and self._judged is not None and self._judged.overruled:
            return self._judged_locally(restarts=True)
        if local is None and self._accepts(finding):
            return self._reseeded("after a known deviation")
        if finding is not None:
            self.mismatches.append(self._failures.plain(finding, "global", self._is_downstream()))
            return {
                place: dataclasses.replace(o, history=self._blamed(o.history))
                for place, o in outcomes.items()
            }
        for outcome in outcomes.values():
            if outcome.drifted is not None:
                self._warn_of_drift(outcome.drifted)
        return outcomes

    def _culprit(self, finding: Finding, local: Local, level: str) -> dict[int, Outcome]:
        known = self.choice.known
        if known is not None and finding.kind == "value":
            finding = dataclasses.replace(
                finding, detail=f"{finding.detail}, worse than the known {known.bound:g}"
            )
        self.mismatches.append(
            self._failures.examined(self._evaluation, local, finding, level, self._is_downstream())
        )
        if self._session.options.repair:
            try:
                self._look_at(repairing.repair(self._evaluation, local.goldens, finding, self.result))
            except repairing.CannotRepair as reason:
                self._session.note(
                    f"repair: {self.call.name}", f"{self._name} could not be repaired: {reason}"
                )
            else:
                self._damaged = False
                self._session.tally.notes["repair"] = "each culprit's output was replaced by its golden"
                return self._carried_on(local.goldens, blamed=set())
        return self._carried_on(local.goldens, local_level.wrong_outputs(self._evaluation, local))

    def _carried_on(self, local: Goldens | None, blamed: set[int]) -> dict[int, Outcome]:
        """The shadows carry on from the golden, so that the damage can be followed downstream."""
        results = {}
        # A wrong view lies in its base's storage, whose shadow must stay as it is.
        if "global" in self._session.options.levels and not (
            self.call.readings[0].settle or self.call.is_view
        ):
            try:
                results = self._global_goldens(local).results
            except (NoVerdict, WrongStructure):
                results = {}
        outcomes = {}
        for place, value in self._evaluation.values.items():
            golden = results.get(place)
            fits = (
                golden is not None
                and golden.shape == value.host.shape
                and tensors.is_inexact(value.host.dtype)
            )
            past = history.merge((self._past, History(self._evaluation.arithmetic[place].narrowest)))
            if fits and golden is not None and self._session.reporting.is_on:
                measured = drift.measure(self._evaluation.pair(place, golden))
                self._figures["drift"] = max(self._figures.get("drift", 0.0), measured)
            outcomes[place] = Outcome(
                golden if fits else None, self._blamed(past) if place in blamed else past
            )
        return outcomes

    def _blamed(self, past: History) -> History:
        return past._replace(culprit=past.culprit or self._name)

    def _reseeded(self, why: str) -> dict[int, Outcome]:
        return {
            place: Outcome(None, self._past.reseeded(), reseeded=why) for place in self._evaluation.values
        }

    def _remember_repacked(self, goldens: Goldens | None) -> None:
        for place, repacked in goldens.repacked.items() if goldens else ():
            stand_ins.remember(self._evaluation.outputs[place].device, repacked.operand.value)
            self._session.tally.notes.setdefault(
                "repacked", "repacked weights are checked by the calls that use them"
            )

    def _accepts(self, finding: Finding | None) -> bool:
        """Whether a `known` entry covers this failure."""
        known, tally = self.choice.known, self._session.tally
        if known is None:
            return False
        tally.known_seen[known] += 1
        if finding is None:
            return False
        tally.known_deviated[known] += 1
        self._accepted = finding.kind == "value" and local_level.is_within(
            self._evaluation, self._local, finding, known.bound
        )
        return self._accepted

    def _warn_of_drift(self, drifted: History) -> None:
        size = f"is {drifted.drift:.2g}" if drifted.drift < float("inf") else "has made NaN or infinity"
        limit = drift.accumulated_limit(drifted.format)
        self._session.note(
            "drift",
            f"drift from accumulated rounding {size} at {self._name}, past the {limit:.2g} usual for "
            f"{drifted.format.name}, though no op is wrong; {global_level.amplified_by(drifted)}",
        )

    def _corrupted(self, change: Corruption) -> None:
        value = change.value
        what = f"it changed between {change.last_call} and this call, and no op wrote it"
        if change.certain:
            finding = corruption.changed(value, value.host.clone(), change.expected, what)
            self.mismatches.append(self._failures.plain(finding, "local", self._is_downstream()))
        else:
            self._session.note(
                "unseen write",
                f"{value.label} of {self._name}: {what}. Either a C++ extension did, or it is corrupted; "
                "wrap the extension's kernels with compmode.operation to have them checked",
            )

    def _is_downstream(self) -> bool:
        return any(operand.history.culprit not in ("", self._name) for operand in self._inputs.operands)
