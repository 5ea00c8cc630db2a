"""The engine of one run: takes described calls, and records what comes of them."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from compmode import ranks, tree
from compmode.adapters import registry
from compmode.config.options import Options
from compmode.engine import history, routine, selection, state
from compmode.engine.call import Args, Call, Kwargs, RunFailed
from compmode.engine.inputs import tensors_in
from compmode.engine.inspection import Inspection
from compmode.engine.location import Location, Site
from compmode.engine.reporting import Reporting
from compmode.engine.run import Run
from compmode.engine.sampling import Sampling
from compmode.engine.selection import Choice, Selection
from compmode.engine.shadows import Shadows
from compmode.engine.values import first_line
from compmode.errors import FastDispatchError, MismatchError, UncheckedError
from compmode.judge import drift
from compmode.judge.case import NoVerdict
from compmode.records import CallRecord
from compmode.reports import summary
from compmode.reports.log import Log
from compmode.reports.messages import call_name
from compmode.reports.tally import KEPT_PER_LEVEL, Tally


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.selection = Selection(options)
        self.location = Location()
        self.tally = Tally()
        self.shadows = Shadows(self.tally, "global" in options.levels, options.memory_budget)
        self._sampling = Sampling(options.sample) if options.sample else None
        self._skips_steps = bool(options.steps or options.ranks)
        self.may_skip = (self._skips_steps or bool(options.sample)) and not options.fallback
        self.log = Log()
        self.explains = True
        self.spared: tuple[str, str] | None = None  # an op and module that `blame` wants left wrong
        self.reporting = Reporting(options, self.note)
        self.run = Run(self.tally, self.location.next_step, self.summary)
        self.lock = threading.RLock()
        self._calls = 0
        self._mirroring = False
        self._requirements_met: set[str] = set()
        self._requirements_missed: dict[str, str] = {}

    def summary(self) -> str:
        if ranks.is_left_out(self.options.ranks) and not self.tally.checked:
            return f"compmode: rank {ranks.current()} is left out by the ranks option"
        return summary.summarise(self.tally, self.selection.unmatched())

    def start_over(self) -> None:
        """For a forked child: the parent's findings are not its own, and no other thread came with it."""
        self.lock = threading.RLock()
        vars(self.tally).update(vars(Tally()))
        self.shadows.clear()
        self.reporting = Reporting(self.options, self.note)

    def note(self, topic: str, text: str) -> None:
        """Warns once per topic, and repeats it in the summary."""
        if topic not in self.tally.notes:
            self.tally.notes[topic] = text
            self.log.warning(text)

    def skips_step(self, op: str) -> bool:
        """Whether `steps` or `ranks` leaves this call out; if so it is counted, and the caller runs it."""
        why = self._skips_steps and self.selection.skips(self.location.step)
        if not why:
            return False
        if self.options.fallback and self.selection.choose(op, self.location.site().module).falls_back:
            return False
        self._leave_out(op, why)
        if self._mirroring:  # writes go unrecorded from here on
            self._mirroring = False
            self.shadows.clear()
        return True

    def skips_at_once(self, op: str, args: Args, kwargs: Kwargs, written: Any) -> bool:
        """Like `skips_step`, and for `sample` too where that needs no more than the arguments.

        It spares a front end describing a call that writes no more than the one tensor `written`.
        """
        if self._skips_steps and self.skips_step(op):
            return True
        if self._sampling is None or self.selection.has_patterns or self.tally.totals:
            return False
        if not self._sampling.skips(op, args, kwargs, last_word=False):
            return False
        self._leave_out(op, selection.NOT_SAMPLED)
        self.location.note_forward(with_frames=False)
        if written is not None:
            self.shadows.forget(written)
        return True

    def execute(self, call: Call, insist: bool = False) -> Any:
        """Runs the call, once, and returns its result. With `insist`, anything but a pass raises."""
        __tracebackhide__ = True
        try:
            return self._execute(call, insist)
        except BaseException as error:
            state.recover(error)
            if isinstance(error, MemoryError) or not isinstance(error, Exception):
                # It may have struck anywhere, even in the middle of a store.
                self.shadows.clear()
                self.tally.add_unchecked(call.name, f"it was cut short by {type(error).__name__}")
            if not isinstance(error, Exception):
                self.location.leave_all_modules()  # PyTorch calls no hook for these
            raise

    def _execute(self, call: Call, insist: bool) -> Any:
        __tracebackhide__ = True
        if not insist and self.skips_step(call.name):
            return call.run()
        self._mirroring = True
        self.location.note_forward()
        site = self.location.site() if call.node is None else Site(call.node, in_graph=True)
        choice = self.selection.choose(call.name, site.module)
        if choice.falls_back and call.on_cpu is not None and not insist:
            self.tally.left_out[call.name, selection.ON_CPU] += 1
            self.reporting.end(
                CallRecord(self._next_call(), call.name, site.module, self.location.step, "fallback")
            )
            return self._run_unchecked(dataclasses.replace(call, run=call.on_cpu), hide_inner_ops=True)
        left_out = choice.left_out or (selection.EXCLUDED if (call.name, site.module) == self.spared else "")
        if not (left_out or insist) and self._is_not_sampled(call):
            left_out = selection.NOT_SAMPLED
        if left_out and not insist:
            self._leave_out(call.name, left_out)
            return self._run_unchecked(call, hide_inner_ops=left_out != selection.NOT_INCLUDED)
        if not call.readings:
            return self._without_golden(call, choice, site.module, insist)

        return self._check(call, choice, site, insist)

    def _check(self, call: Call, choice: Choice, site: Site, insist: bool) -> Any:
        __tracebackhide__ = True
        is_plain = "local" in self.options.levels and not self.location.in_optimizer()
        key = routine.signature(call, choice) if is_plain else None
        known = call.readings[0].routines.get(key)
        shortcut = None if known is None else routine.Shortcut(self, call, choice, known)
        inspection, failure = None, None
        with self.lock:
            self.shadows.tick = self._calls = number = self._calls + 1
            if self.reporting.is_on:
                self.reporting.begin(number, call.name, site.module, self.location.step)
            if shortcut is None or not shortcut.prepare():
                inspection = Inspection(self, call, choice, site, number)
                failure = self._attempt(call, insist, inspection.prepare)
        if inspection is not None and failure is not None:
            return self._conclude(inspection, failure, self._run_unchecked(call, hide_inner_ops=True), insist)

        inner_writes: list[Any] = []
        thread = state.thread
        outer_writes, thread.inner_writes = thread.inner_writes, inner_writes
        try:
            result = self._run(call, hide_inner_ops=True)
        except RunFailed as error:
            inspection = inspection or Inspection(self, call, choice, site, number)
            self._conclude(inspection, inspection.gave_nothing(error), None, insist)
            raise
        finally:
            thread.inner_writes = outer_writes
        if result is NotImplemented:  # Python goes on to the other operand
            return result
        with self.lock:
            if inspection is None:
                assert shortcut is not None
                if not inner_writes and shortcut.finish(result, call_name(call.name, site.module, number)):
                    self._passed_shortly(shortcut, call, choice, site, number)
                    return result
                inspection = Inspection(self, call, choice, site, number)
                failure = self._attempt(call, insist, inspection.prepare, shortcut.values_before())
            inspection.inner_writes = inner_writes
            failure = failure or self._attempt(call, insist, inspection.finish, result, key)
        if failure is not None:
            self._after_unchecked(call, result)
        return self._conclude(inspection, failure, result if failure else inspection.result, insist)

    def _passed_shortly(
        self, shortcut: routine.Shortcut, call: Call, choice: Choice, site: Site, number: int
    ) -> None:
        self.tally.checked += 1
        if choice.required_by:
            self._requirements_met.update(choice.required_by)
        if self.reporting.is_on:
            with state.on_host():
                pair = shortcut.local_pair()
                local = drift.measure(pair)
            drifted = shortcut.history.drift if "global" in self.options.levels else None
            figures = local, drifted, pair.arithmetic.narrowest.eps
            self.reporting.end(CallRecord(number, call.name, site.module, self.location.step, "ok", *figures))

    def _conclude(self, inspection: Inspection, failure: NoVerdict | None, result: Any, insist: bool) -> Any:
        __tracebackhide__ = True
        with self.lock:
            self._record(inspection, failure, insist)
        if inspection.mismatches and (insist or self.options.on_mismatch == "raise"):
            if inspection.call.raise_later is None:
                raise MismatchError(inspection.mismatches[0]) from None
            inspection.call.raise_later(MismatchError(inspection.mismatches[0]))
        return result

    def _is_not_sampled(self, call: Call) -> bool:
        if self._sampling is None or not call.readings:
            return False
        return self._sampling.skips(call.name, call.args, call.kwargs, last_word=True)

    def _leave_out(self, op: str, why: str) -> None:
        self.tally.left_out[op, why] += 1
        if self.options.report is not None:  # it has no number, but it too may bring the process down
            self.reporting.begin(0, op, self.location.site().module, self.location.step)

    def _next_call(self) -> int:
        with self.lock:
            self._calls += 1
            return self._calls

    def _without_golden(self, call: Call, choice: Choice, module: str, insist: bool) -> Any:
        __tracebackhide__ = True
        takes_tensors = call.dispatched or _holds_tensor((call.args, call.kwargs))
        number = self._next_call() if takes_tensors else 0
        if takes_tensors and call.counts(None):
            self.reporting.begin(number, call.name, module, self.location.step)
        result = self._run_unchecked(call, hide_inner_ops=False)
        if (takes_tensors or _holds_tensor(result)) and call.counts(result):
            step = self.location.step
            self.reporting.end(
                CallRecord(
                    number or self._next_call(), call.name, module, step, "unchecked", reason=call.no_golden
                )
            )
            self._unchecked(call, choice, NoVerdict(call.no_golden), insist)
        return result

    def _attempt(self, call: Call, insist: bool, phase: Any, *args: Any) -> NoVerdict | None:
        try:
            with state.on_host():
                phase(*args)
        except FastDispatchError:
            raise
        except Exception as error:  # whatever goes wrong in checking, the model goes on
            state.recover(error)
            is_reason = isinstance(error, NoVerdict)
            for tensor in () if is_reason else tensors_in((call.args, call.kwargs)):
                self.shadows.forget(tensor)  # its mirror may be half written
            failure = NoVerdict(str(error) if is_reason else f"checking it raised {first_line(error)}")
            # A traceback would keep the call's device memory until a collection.
            failure.__cause__ = (error.__cause__ if is_reason else error) if insist else None
            return failure
        return None

    def _record(self, inspection: Inspection, failure: NoVerdict | None, insist: bool) -> None:
        if self.reporting.is_on:
            self.reporting.end(inspection.record(failure))
        for mismatch in inspection.mismatches:
            self.tally.add_mismatch(mismatch)
            if self.tally.totals[mismatch.level] <= KEPT_PER_LEVEL:
                self.reporting.mismatch(mismatch)
            if not insist and self.options.on_mismatch == "log":
                self.log.mismatch(mismatch)
        if failure is None:
            self.tally.checked += 1
            if inspection.choice.required_by:
                self._requirements_met.update(inspection.choice.required_by)
        else:
            self._unchecked(inspection.call, inspection.choice, failure, insist and not inspection.mismatches)

    def _unchecked(self, call: Call, choice: Choice, reason: NoVerdict, insist: bool) -> None:
        text = f"{call.name} was not checked: {reason}"
        for pattern in choice.required_by:
            self._requirements_missed.setdefault(pattern, text)
        is_new = self.tally.add_unchecked(call.name, str(reason))
        if insist:
            raise UncheckedError(text) from reason.__cause__
        if is_new:
            self.log.warning(text)

    def _run(self, call: Call, hide_inner_ops: bool) -> Any:
        __tracebackhide__ = True
        before = state.thread.inside_op
        state.thread.inside_op = before or hide_inner_ops or call.name.startswith("aten.")
        try:
            return call.run()
        except BaseException:
            self.pass_over((), call.writes, ())
            raise
        finally:
            state.thread.inside_op = before

    def _run_unchecked(self, call: Call, hide_inner_ops: bool) -> Any:
        __tracebackhide__ = True
        result = self._run(call, hide_inner_ops)
        self._after_unchecked(call, result)
        return result

    def _after_unchecked(self, call: Call, result: Any) -> None:
        arguments = (call.args, call.kwargs)
        self.pass_over(arguments, (call.writes, call.consumes), result)
        if not call.name.startswith("aten."):  # nothing says what else an opaque call writes
            with self.lock:
                for tensor in tensors_in(arguments):
                    self.shadows.export(tensor)

    def pass_over(self, arguments: Any, writes: Any, result: Any) -> None:
        """Keeps the shadows truthful around a call that is not checked."""
        with self.lock:
            past = history.CLEAN
            if self.tally.totals:
                past = history.merge(map(self.shadows.history_of, tensors_in(arguments))).reseeded()
            for tensor in tensors_in(writes):
                self.shadows.forget(tensor, past)
            for tensor in tensors_in(result) if past.culprit else ():
                if not self.shadows.history_of(tensor).culprit:
                    self.shadows.forget(tensor, past)

    def close(self) -> UncheckedError | None:
        """Frees the shadows. Returns the error for `require`, if it was not met."""
        self.shadows.release()
        self.location.release()
        if ranks.is_left_out(self.options.ranks):  # an error here would bring the whole job down
            return None
        self.tally.unmet_requirements = [
            self._requirements_missed.get(pattern, f"no call that matches {pattern!r} got a verdict")
            for pattern in self.options.require
            if pattern in self._requirements_missed or pattern not in self._requirements_met
        ]
        unmet = self.tally.unmet_requirements
        return UncheckedError("required, but " + "; ".join(unmet)) if unmet else None


def _holds_tensor(nested: Any) -> bool:
    """A helper that neither takes nor gives a tensor is not an op."""
    try:
        leaves = [leaf for _, leaf in tree.leaves(nested, registry.is_registered)]
    except RecursionError:
        return True
    return any(registry.adapter_for(leaf) or registry.looks_like_tensor(leaf) for leaf in leaves)
