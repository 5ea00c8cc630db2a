"""Runs one call that is to be checked, by the short way or the full inspection, and records the outcome."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from compmode.engine import routine, state
from compmode.engine.call import Call, RunFailed
from compmode.engine.inputs import tensors_in
from compmode.engine.inspection import Inspection
from compmode.engine.location import Site
from compmode.engine.selection import Choice
from compmode.engine.values import first_line
from compmode.errors import FastDispatchError, MismatchError
from compmode.judge import drift
from compmode.judge.case import NoVerdict
from compmode.records import CallRecord
from compmode.reports.messages import call_name
from compmode.reports.tally import KEPT_PER_LEVEL

if TYPE_CHECKING:
    from compmode.engine.session import Session


def check(session: Session, call: Call, choice: Choice, site: Site, insist: bool) -> Any:
    __tracebackhide__ = True
    is_plain = "local" in session.options.levels and not session.location.in_optimizer()
    key = routine.signature(call, choice) if is_plain else None
    known = call.readings[0].routines.get(key)
    shortcut = None if known is None else routine.Shortcut(session, call, choice, known)
    inspection, failure = None, None
    with session.lock:
        session.shadows.tick = number = session.next_call()
        if session.reporting.is_on:
            session.reporting.begin(number, call.name, site.module, session.location.step)
        if shortcut is None or not shortcut.prepare():
            inspection = Inspection(session, call, choice, site, number)
            failure = _attempt(session, call, insist, inspection.prepare)
    if inspection is not None and failure is not None:
        return _conclude(
            session, inspection, failure, session.run_unchecked(call, hide_inner_ops=True), insist
        )

    inner_writes: list[Any] = []
    thread = state.thread
    outer_writes, thread.inner_writes = thread.inner_writes, inner_writes
    try:
        result = session.run_op(call, hide_inner_ops=True)
    except RunFailed as error:
        inspection = inspection or Inspection(session, call, choice, site, number)
        _conclude(session, inspection, inspection.gave_nothing(error), None, insist)
        raise
    finally:
        thread.inner_writes = outer_writes
    if result is NotImplemented:  # Python goes on to the other operand
        return result
    with session.lock:
        if inspection is None:
            assert shortcut is not None
            if not inner_writes and shortcut.finish(result, call_name(call.name, site.module, number)):
                _passed_shortly(session, shortcut, call, choice, site, number)
                return result
            inspection = Inspection(session, call, choice, site, number)
            failure = _attempt(session, call, insist, inspection.prepare, shortcut.values_before())
        inspection.inner_writes = inner_writes
        failure = failure or _attempt(session, call, insist, inspection.finish, result, key)
    if failure is not None:
        session.after_unchecked(call, result)
    return _conclude(session, inspection, failure, result if failure else inspection.result, insist)


def _passed_shortly(
    session: Session, shortcut: routine.Shortcut, call: Call, choice: Choice, site: Site, number: int
) -> None:
    session.count_checked(choice)
    if session.reporting.is_on:
        with state.on_host():
            pair = shortcut.local_pair()
            local = drift.measure(pair)
        drifted = shortcut.history.drift if "global" in session.options.levels else None
        figures = local, drifted, pair.arithmetic.narrowest.eps
        session.reporting.end(
            CallRecord(number, call.name, site.module, session.location.step, "ok", *figures)
        )


def _conclude(
    session: Session, inspection: Inspection, failure: NoVerdict | None, result: Any, insist: bool
) -> Any:
    __tracebackhide__ = True
    with session.lock:
        _record(session, inspection, failure, insist)
    if inspection.mismatches and (insist or session.options.on_mismatch == "raise"):
        if inspection.call.raise_later is None:
            raise MismatchError(inspection.mismatches[0]) from None
        inspection.call.raise_later(MismatchError(inspection.mismatches[0]))
    return result


def _attempt(session: Session, call: Call, insist: bool, phase: Any, *args: Any) -> NoVerdict | None:
    try:
        with state.on_host():
            phase(*args)
    except FastDispatchError:
        raise
    except Exception as error:  # whatever goes wrong in checking, the model goes on
        state.recover(error)
        is_reason = isinstance(error, NoVerdict)
        for tensor in () if is_reason else tensors_in((call.args, call.kwargs)):
            session.shadows.forget(tensor)  # its mirror may be half written
        failure = NoVerdict(str(error) if is_reason else f"checking it raised {first_line(error)}")
        # A traceback would keep the call's device memory until a collection.
        failure.__cause__ = (error.__cause__ if is_reason else error) if insist else None
        return failure
    return None


def _record(session: Session, inspection: Inspection, failure: NoVerdict | None, insist: bool) -> None:
    if session.reporting.is_on:
        session.reporting.end(inspection.record(failure))
    for mismatch in inspection.mismatches:
        session.tally.add_mismatch(mismatch)
        if session.tally.totals[mismatch.level] <= KEPT_PER_LEVEL:
            session.reporting.mismatch(mismatch)
        if not insist and session.options.on_mismatch == "log":
            session.log.mismatch(mismatch)
    if failure is None:
        session.count_checked(inspection.choice)
    else:
        session.count_unchecked(
            inspection.call, inspection.choice, failure, insist and not inspection.mismatches
        )
