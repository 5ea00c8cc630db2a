"""Takes one call through capture and check, by its cached plan if it has one, and records the verdict."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from compmode.adapters import registry
from compmode.adapters.torch_tensors import TorchAdapter
from compmode.capture import capturing, damage, repairing, values, weights
from compmode.capture.arithmetic import Declared, allowed
from compmode.capture.call import Call, RunFailed
from compmode.capture.capturing import Capture
from compmode.capture.location import Site
from compmode.capture.shadows import Change, Held
from compmode.capture.values import Value
from compmode.checks import global_level, non_finite
from compmode.checks.captured import AFTER_OPTIMIZER, CLEAN, CapturedCall, Region, joined
from compmode.checks.levels import BLOWN_UP, Check, Policy
from compmode.checks.plan import Plan, plan_of
from compmode.compat import dispatch
from compmode.core import formats, tensors, tree
from compmode.errors import FastDispatchError, MismatchError
from compmode.judge import drift
from compmode.judge.case import NoVerdict, Right, Unchecked, Verdict, Wrong
from compmode.printing import first_line
from compmode.records import Mismatch, call_name
from compmode.session.bookkeeping import Bookkeeper
from compmode.session.failures import Failures
from compmode.session.selection import OpOptions

_MOST_PLANNED_ELEMENTS = 1 << 17
_MOST_PLANS = 256
_NAMES = frozenset((bool, torch.dtype))  # the outputs' dtypes may depend on their values
_SETTINGS = tree.ATOMS | {torch.device, torch.layout, torch.memory_format}
_RIGHT = Right()


class Checking:
    """One call. The lines of the planned way are written for speed: each costs as much as a small op."""

    __slots__ = (
        "_call",
        "_capture",
        "_figures",
        "_mismatches",
        "_number",
        "_options",
        "_recalled",
        "_result",
        "_run",
        "_site",
        "_strict",
    )

    def __init__(self, run: Bookkeeper, call: Call, options: OpOptions, site: Site, strict: bool) -> None:
        self._run, self._call, self._options, self._site, self._strict = run, call, options, site, strict
        self._mismatches: list[Mismatch] = []
        self._figures: dict[str, float] = {}
        self._recalled: dict[int, Value] = {}

    def execute(self) -> tuple[Any, Verdict]:
        __tracebackhide__ = True
        run, call = self._run, self._call
        is_plain = "local" in run.options.levels and not run.location.in_optimizer()
        may_recall = is_plain and call.dispatched and call.device != "cpu"
        key = _plan_key(call, self._options) if is_plain else None
        plan, verdict = call.variants[0].plans.get(key), None
        with run.lock:
            run.shadows.tick = self._number = run.begin(call.name, self._site.module)
            if may_recall and not (self._strict or run.options.repair):
                self._recalled = weights.recall(call, self._site.module, run.shadows)
            held = None if plan is None else run.shadows.hold(call.args, plan.places, self._recalled)
            if held is None:
                verdict = self._attempt(self._prepare, self._recalled)
        if verdict is not None:
            return self._conclude(run.run_unchecked(call, hide_inner_ops=True), verdict)

        inner_writes: damage.InnerWrites = {}
        outer_writes, damage.thread.inner_writes = damage.thread.inner_writes, inner_writes
        try:
            result = run.run_op(call, hide_inner_ops=True)
        except RunFailed as error:
            if not error.excuse:
                self._mismatches.append(self._failures.without_result(call, error.finding))
            self._conclude(None, Unchecked(error.excuse) if error.excuse else Wrong(error.finding))
            raise
        finally:
            damage.thread.inner_writes = outer_writes
        if result is NotImplemented:  # Python goes on to the other operand
            return result, Unchecked("it does not apply")
        self._result = result
        with run.lock:
            if plan is not None and held is not None:
                if not any(inner_writes.values()) and self._passes_by(plan, held):
                    run.record(
                        call.name, self._site.module, self._number, self._options, _RIGHT, (), self._figures
                    )
                    return result, _RIGHT
                verdict = self._attempt(self._prepare, _values_before(held) | self._recalled)
            verdict = verdict or self._attempt(self._finish, inner_writes, key) or _RIGHT
        if isinstance(verdict, Unchecked):
            run.after_unchecked(call, result)
        return self._conclude(result if isinstance(verdict, Unchecked) else self._result, verdict)

    def _conclude(self, result: Any, verdict: Verdict) -> tuple[Any, Verdict]:
        __tracebackhide__ = True
        run, call, mismatches = self._run, self._call, self._mismatches
        with run.lock:
            run.record(
                call.name,
                self._site.module,
                self._number,
                self._options,
                verdict,
                mismatches,
                self._figures,
                self._strict,
            )
            error = None if run.origins is None else run.origins.take_error()
        if mismatches and (self._strict or run.options.on_mismatch == "raise"):
            error = MismatchError(mismatches[0])
        if error is not None:
            if call.raise_later is None:
                raise error from None
            call.raise_later(error)
        return result, verdict

    def _attempt(self, phase: Callable[..., Verdict | None], *args: Any) -> Verdict | None:
        try:
            with dispatch.on_host():
                verdict = dispatch.quietly(phase, *args)
        except FastDispatchError:
            raise
        except NoVerdict as reason:
            dispatch.recover(reason)
            verdict = Unchecked(str(reason), reason.__cause__)
        except Exception as error:  # whatever goes wrong in checking, the model goes on
            dispatch.recover(error)
            for tensor in registry.tensors_in((self._call.args, self._call.kwargs)):
                self._run.shadows.forget(tensor)  # its mirror may be half written
            verdict = Unchecked(f"checking it raised {first_line(error)}", error)
        # A traceback would keep the call's device memory until a collection.
        if isinstance(verdict, Unchecked) and not self._strict:
            verdict = Unchecked(verdict.reason)
        return verdict

    @property
    def _failures(self) -> Failures:
        capture = getattr(self, "_capture", None)
        culprits = (x.history.culprit for x in capture.inputs.operands) if capture else ()
        downstream = self._fed_non_finite or any(culprit not in ("", self._name) for culprit in culprits)
        return Failures(self._run, self._call.name, self._site, self._number, downstream)

    @property
    def _fed_non_finite(self) -> bool:
        capture, origins = getattr(self, "_capture", None), self._run.origins
        return bool(
            capture and origins and origins.has_fed(x.value for x in capture.inputs.operands if x.read)
        )

    @property
    def _declared(self) -> Declared:
        """The run's options go before the op's own."""
        call, (precision, compute, profile) = self._call, self._options.declared
        return Declared(precision or call.precision, compute or call.compute, profile)

    @property
    def _name(self) -> str:
        return call_name(self._call.name, self._site.module, self._number)

    def _prepare(self, before: dict[int, Value]) -> None:
        with dispatch.no_subclass_function():
            self._capture = Capture(self._call, self._run.shadows, self._site.module, self._number, before)
        self._report(self._capture.changes)

    def _report(self, changes: list[Change]) -> None:
        for change in changes:
            self._mismatches += self._failures.corrupted(change, "this call")

    def _captured(self, inner_writes: damage.InnerWrites) -> CapturedCall:
        call, options = self._call, self._options
        checker = options.checker if options.has_checker and call.checker is None else call.checker
        with dispatch.no_subclass_function():
            return self._capture.finish(self._result, self._declared, checker, inner_writes)

    def _finish(self, inner_writes: damage.InnerWrites, key: Hashable | None) -> Verdict:
        run, call, known = self._run, self._call, self._options.known
        captured = self._captured(inner_writes)
        restarts = call.restarts_drift or (AFTER_OPTIMIZER if run.location.in_optimizer() else "")
        policy = Policy(
            run.options.levels,
            run.options.max_drift,
            known.bound if known else None,
            restarts,
            run.reporting.is_on,
            checksums=not (self._strict or self._options.required_by),  # as reproducers are
            fed_non_finite=self._fed_non_finite,
        )
        check = Check(captured, policy, self._capture.widened)
        verdict, self._figures, repaired = check.verdict(), check.figures, None
        if (
            self._recalled
            and _counts_against(verdict)
            and (changes := self._capture.read_weights()) is not None
        ):
            self._report(changes)
            return self._finish(inner_writes, key)
        if isinstance(verdict, Wrong) and any(
            x.written and _overlaps_itself(x.region) for x in captured.inputs
        ):
            raise NoVerdict("it writes an expanded tensor, so its result depends on the order of its writes")
        if verdict is BLOWN_UP and run.origins is not None and not self._strict:
            run.origins.observe(check, self._site)
        if isinstance(verdict, Unchecked):  # its cause's traceback leads back to this frame
            verdict = verdict if self._strict else Unchecked(verdict.reason)
            return verdict
        if isinstance(verdict, Wrong) and check.is_culprit:
            self._mismatches.append(self._failures.examined(self._capture, check, verdict, self._declared))
            repaired = self._repaired(check, verdict) if run.options.repair else None
            check.carry_on(repaired)
        elif isinstance(verdict, Wrong):
            self._mismatches.append(self._failures.plain(verdict))
        if run.origins is not None and not (call.is_view or self._strict):
            run.origins.observe(check, self._site)
        if isinstance(verdict, Right):
            self._remark_on(verdict, check)
        if check.repacked:
            run.remark("repacked", "repacked weights are checked by the calls that use them")
        spoilt = check.blamed(check.past) if captured.damage and not repaired else None
        with dispatch.no_subclass_function():
            self._capture.store(check.outcomes, check.repacked, check.past, spoilt)
        plans, adapter = call.variants[0].plans, registry.adapter_for(self._result)
        is_plain = type(self._result) is Tensor and type(adapter) is TorchAdapter and not self._mismatches
        if (
            key is not None
            and is_plain
            and len(plans) < _MOST_PLANS
            and (plan := plan_of(check, call.args, call.dispatched))
        ):
            plans[key] = plan
        return verdict

    def _remark_on(self, verdict: Right, check: Check) -> None:
        note, name = self._run.note, self._name
        if verdict.overruled:
            text = f"{name} differs from its golden, but passes as it agrees with that {verdict.overruled}"
            note(f"overruled: {self._call.name}", text)
        if verdict.one_sided:
            note("one-sided", f"{name} passes, but its error is one-sided: it truncates rather than rounds")
        for outcome in check.outcomes.values():
            if outcome.drifted is not None:
                note("drift", global_level.warning(outcome.drifted, name))

    def _repaired(self, check: Check, verdict: Wrong) -> CapturedCall | None:
        try:
            self._result = repairing.repair(self._capture, check.local.goldens, verdict.finding, self._result)
        except repairing.CannotRepair as reason:
            self._run.note(f"repair: {self._call.name}", f"{self._name} could not be repaired: {reason}")
            return None
        self._run.remark("repair", "each culprit's output was replaced by its golden")
        return self._captured({})

    def _passes_by(self, plan: Plan, held: list[Held]) -> bool:
        """If it does, the shadows are brought up to date."""
        if type(self._result) is not Tensor or self._result.dtype != plan.dtype:
            return False
        try:
            with dispatch.on_host_lightly():
                return self._run.shadows.are_unchanged(held, self._recalled) and dispatch.quietly(
                    self._follow, plan, held, self._result
                )
        except Exception as error:  # the full check meets it again, and says what it means
            dispatch.recover(error)
            return False

    def _follow(self, plan: Plan, held: list[Held], result: Tensor) -> bool:
        run, call, variant, width = self._run, self._call, plan.variant, plan.width
        output = values.read("output", result, values.TORCH)
        if call.dispatched and not capturing.is_on_its_device(result, call.args, call.kwargs):
            return False
        followed = run.origins.of_storage if run.origins else None
        if followed and any(
            region and region.key in followed for region in (output.region, *(h[4] for h in held))
        ):
            return False
        local, drifted, past, has_shadow = list(call.args), list(call.args), CLEAN, False
        for place, _, entry, mirror, region, seen in held:
            if call.dispatched and output.region and output.region.key == region.key:
                return False
            shadow = mirror.golden(region)
            wide = (
                run.shadows.widened(seen, entry, region, width) if variant.widen or shadow is None else seen
            )
            local[place] = wide if variant.widen else seen
            drifted[place] = wide if shadow is None else tensors.widened(shadow, width)
            if not variant.pure:
                local[place], drifted[place] = (
                    tensors.lazy_copy(local[place]),
                    tensors.lazy_copy(drifted[place]),
                )
            has_shadow, past = has_shadow or shadow is not None, joined(past, entry.history)

        actual, name, is_global = output.host, self._name, "global" in run.options.levels
        golden, shadow = plan.goldens(
            local, drifted if is_global and has_shadow else None, call.kwargs, actual
        )
        arithmetic = functools.partial(allowed, call, plan.implied, self._declared, output.format)
        format = plan.passes_locally(actual, golden, local, call.kwargs, arithmetic)
        if format is None:
            return False
        kept = (
            plan.passes_globally(actual, shadow, past, format, name, run.options.max_drift)
            if is_global
            else (None, past.reseeded())
        )
        if kept is None or (kept[0] is None and non_finite.worst_in(actual)):  # a drift is of finite values
            return False
        if run.reporting.is_on:
            pair = plan.pair(actual, golden, arithmetic())
            self._figures = {"local": drift.measure(pair), "ulp": pair.arithmetic.narrowest.eps}
            self._figures |= {"drift": kept[1].drift} if is_global else {}
        run.shadows.let_go(held, self._recalled, name)
        run.shadows.store(output, *kept, name, 0)
        run.shadows.end_call()
        return True


def _overlaps_itself(region: Region | None) -> bool:
    return region is not None and any(
        size > 1 and not step for size, step in zip(region.shape, region.strides, strict=True)
    )


def _counts_against(verdict: Verdict) -> bool:
    return isinstance(verdict, Wrong) or (
        isinstance(verdict, Right) and bool(verdict.imprecise or verdict.known)
    )


def _values_before(held: list[Held]) -> dict[int, Value]:
    return {
        id(tensor): Value("", seen, formats.of_dtype(seen.dtype), tensor, values.TORCH, region)
        for _, tensor, _, _, region, seen in held
    }


def _plan_key(call: Call, options: OpOptions) -> Hashable | None:
    """Equal for calls that have the same plan; None for one that can have none."""
    if call.writes or call.consumes or call.repacks or call.unread or call.comparable or call.restarts_drift:
        return None
    if (
        call.inspect
        or call.is_view
        or call.computed_in
        or formats.FLOAT64 in (call.compute, options.declared.compute)
    ):
        return None
    if call.checker is not None or options.checker is not None or options.known is not None:
        return None
    parts = [call.name, call.casts, torch.get_default_dtype()]
    for argument in call.args:
        kind = type(argument)
        if kind is Tensor or kind is Parameter:
            if argument.numel() > _MOST_PLANNED_ELEMENTS or values.is_packed(argument):
                return None
            parts += argument.dtype, not argument.dim()
        elif not _add_setting(argument, parts, call):
            return None
    for name, argument in call.kwargs.items():
        parts.append(name)
        if not _add_setting(argument, parts, call):
            return None
    return tuple(parts)


def _add_setting(argument: Any, parts: list[Any], call: Call) -> bool:
    kind = type(argument)
    parts.append((argument,) if kind in _NAMES else kind)
    if kind is tuple or (kind is list and call.dispatched):  # another op, or its golden, could change a list
        return all(type(item) is int for item in argument)
    return kind in _SETTINGS or kind in _NAMES
