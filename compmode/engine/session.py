"""The engine of one run: takes described calls, and records what comes of them."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

import torch

from compmode import ranks, tree
from compmode.adapters import registry
from compmode.config.options import Options
from compmode.engine import checking, history, selection, state
from compmode.engine.call import Args, Call, Kwargs
from compmode.engine.inputs import tensors_in
from compmode.engine.location import Location, Site
from compmode.engine.reporting import Reporting
from compmode.engine.run import Run
from compmode.engine.sampling import Sampling
from compmode.engine.selection import Choice, Selection
from compmode.engine.shadows import Shadows
from compmode.errors import UncheckedError
from compmode.judge.case import NoVerdict
from compmode.records import CallRecord
from compmode.reports import summary
from compmode.reports.log import Log
from compmode.reports.tally import Tally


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

    def choice_here(self, op: str) -> Choice:
        site = self.location.site()
        return self.selection.choose(op, site.module, site.caller)

    def skips_step(self, op: str) -> bool:
        """Whether `steps` or `ranks` leaves this call out; if so it is counted, and the caller runs it."""
        why = self._skips_steps and self.selection.skips(self.location.step)
        if not why:
            return False
        if self.options.fallback and self.choice_here(op).falls_back:
            return False
        self._leave_out(op, why)
        if self._mirroring:  # writes go unrecorded from here on
            self._mirroring = False
            self.shadows.clear()
        return True

    def skips_view(self) -> bool:
        """Whether the options leave a view unchecked. Like the views that pass, it is not counted."""
        if self._skips_steps and self.selection.skips(self.location.step):
            return True
        return self._sampling is not None and self._sampling.skips_view()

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
        if torch.is_grad_enabled():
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
        choice = self.selection.choose(call.name, site.module, site.caller)
        if choice.falls_back and call.on_cpu is not None and not insist:
            self.tally.left_out[call.name, selection.ON_CPU] += 1
            self.reporting.end(
                CallRecord(self.next_call(), call.name, site.module, self.location.step, "fallback")
            )
            return self.run_unchecked(dataclasses.replace(call, run=call.on_cpu), hide_inner_ops=True)
        left_out = choice.left_out or (selection.EXCLUDED if (call.name, site.module) == self.spared else "")
        if not (left_out or insist or choice.required_by) and self._is_not_sampled(call):
            left_out = selection.NOT_SAMPLED
        if left_out and not insist:
            self._leave_out(call.name, left_out)
            return self.run_unchecked(call, hide_inner_ops=left_out != selection.NOT_INCLUDED)
        if not call.readings:
            return self._without_golden(call, choice, site.module, insist)

        return checking.check(self, call, choice, site, insist)

    def _is_not_sampled(self, call: Call) -> bool:
        if self._sampling is None or not call.readings:
            return False
        return self._sampling.skips(call.name, call.args, call.kwargs, last_word=True)

    def _leave_out(self, op: str, why: str) -> None:
        self.tally.left_out[op, why] += 1
        if self.options.report is not None:  # it has no number, but it too may bring the process down
            self.reporting.begin(0, op, self.location.site().module, self.location.step)

    def next_call(self) -> int:
        with self.lock:
            self._calls += 1
            return self._calls

    def _without_golden(self, call: Call, choice: Choice, module: str, insist: bool) -> Any:
        __tracebackhide__ = True
        takes_tensors = call.dispatched or _holds_tensor((call.args, call.kwargs))
        number = self.next_call() if takes_tensors else 0
        if takes_tensors and call.counts(None):
            self.reporting.begin(number, call.name, module, self.location.step)
        result = self.run_unchecked(call, hide_inner_ops=False)
        if (takes_tensors or _holds_tensor(result)) and call.counts(result):
            step = self.location.step
            self.reporting.end(
                CallRecord(
                    number or self.next_call(), call.name, module, step, "unchecked", reason=call.no_golden
                )
            )
            self.count_unchecked(call, choice, NoVerdict(call.no_golden), insist)
        return result

    def count_checked(self, choice: Choice) -> None:
        self.tally.checked += 1
        if choice.required_by:
            self._requirements_met.update(choice.required_by)

    def count_unchecked(self, call: Call, choice: Choice, reason: NoVerdict, insist: bool) -> None:
        text = f"{call.name} was not checked: {reason}"
        for pattern in choice.required_by:
            self._requirements_missed.setdefault(pattern, text)
        is_new = self.tally.add_unchecked(call.name, str(reason))
        if insist:
            raise UncheckedError(text) from reason.__cause__
        if is_new:
            self.log.warning(text)

    def run_op(self, call: Call, hide_inner_ops: bool) -> Any:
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

    def run_unchecked(self, call: Call, hide_inner_ops: bool) -> Any:
        __tracebackhide__ = True
        result = self.run_op(call, hide_inner_ops)
        self.after_unchecked(call, result)
        return result

    def after_unchecked(self, call: Call, result: Any) -> None:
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
        unmet = [
            self._requirements_missed.get(pattern, f"no call that matches {pattern!r} got a verdict")
            for pattern in self.options.require
            if pattern in self._requirements_missed or pattern not in self._requirements_met
        ]
        self.tally.unmet_requirements += unmet
        return UncheckedError("required, but " + "; ".join(unmet)) if unmet else None


def _holds_tensor(nested: Any) -> bool:
    """A helper that neither takes nor gives a tensor is not an op."""
    try:
        leaves = [leaf for _, leaf in tree.leaves(nested, registry.is_registered)]
    except RecursionError:
        return True
    return any(registry.adapter_for(leaf) or registry.looks_like_tensor(leaf) for leaf in leaves)
