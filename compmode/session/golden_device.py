"""Which calls `golden_device` may pass by itself, and how far it is trusted.

It may be the very device under test, so its golden may share a kernel's bug. Some of the calls that it passes
are therefore checked again on the CPU, and after one disagreement the CPU decides for that op.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from compmode.capture import backend_flags
from compmode.capture.capturing import Capture
from compmode.checks import screening
from compmode.checks.captured import Args, CapturedCall, Context, Kwargs
from compmode.checks.results import Policy, Result
from compmode.checks.runner import Runner
from compmode.compat import dispatch, schemas
from compmode.compat.schemas import OpOverload
from compmode.core import backend, formats, memory, tensors, tree
from compmode.judge.case import NoVerdict, Right, Unchecked
from compmode.ops.info import op_info
from compmode.reports.summary import count

# Of the calls of one kind that the device passes, these are checked on the CPU too.
_FIRST_AUDITS, _AUDIT_EVERY = (1, 8, 64), 4096
_MAX_DEPTH = 5  # the screen has no more tests than this
_MOST_KINDS = 50_000
# On a GPU these stop the whole process if a value is out of range, and a shadow's may be.
_MAY_ASSERT = ("binary_cross_entropy", "binary_cross_entropy_backward", "_assert_async")


@dataclasses.dataclass(slots=True)
class _Kind:
    """The calls of one op with the same dtypes and layouts."""

    passed: int = 0
    depth: int = 1  # how many of the screen's tests they have needed
    is_lacking: bool = False  # the device cannot run their golden


class GoldenDevice:
    def __init__(self, name: str) -> None:
        self._name = name
        self._kinds: dict[Hashable, _Kind] = {}
        self._distrusted: dict[str, None] = {}
        self._counts = Counter[str]()

    def decide(
        self,
        capture: Capture,
        captured: Callable[[], CapturedCall],
        policy: Policy,
        on_host: Callable[[], Result],
    ) -> Result:
        kind = self._kind_of(capture)
        found = None if kind is None else self._screened(kind, capture, captured, policy)
        if kind is None or found is None:
            self._counts["host"] += 1
            return on_host()
        kind.passed += 1
        if not is_audited(kind.passed):
            self._counts["device"] += 1
            capture.confirm()
            return found
        self._counts["both"] += 1
        name, found = capture.call.name, None  # its goldens need not stay on the device meanwhile
        self._distrusted[name] = None  # until the CPU has agreed
        result = on_host()
        verdict = result.verdict
        is_remarked = isinstance(verdict, Right) and (verdict.imprecise or verdict.known)
        if not (result.is_culprit or is_remarked or isinstance(verdict, Unchecked)):
            del self._distrusted[name]
        return result

    def _kind_of(self, capture: Capture) -> _Kind | None:
        """None for a call that only the host can check."""
        call, inputs, variant = capture.call, capture.inputs, capture.call.variants[0]
        if capture.is_downloaded or variant.anywhere is None or call.name in self._distrusted:
            return None
        if call.inspect or call.undefined or call.repacks or (inputs.has_opaque and not call.dispatched):
            return None
        if variant.op is not None and schemas.family(variant.op) in _MAY_ASSERT:
            return None
        given = [x.value for x in inputs.operands]
        if any(x.host.is_cpu for x in given):
            return None
        layouts = (
            (x.host.dtype, x.host.dim(), x.device.is_contiguous(), not x.device.storage_offset())
            for x in given
        )
        key = call.name, *layouts, *tree.found_in(torch.dtype, (call.args, call.kwargs))
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
        kind = self._kinds.setdefault(key, _Kind())
        return None if kind.is_lacking else kind

    def _screened(
        self, kind: _Kind, capture: Capture, captured: Callable[[], CapturedCall], policy: Policy
    ) -> Result | None:
        try:
            call, device = captured(), capture.placement.device
            variant = call.variants[0]
            golden = variant.anywhere
            assert golden is not None
            if variant.op is None or _is_narrowed(variant.op, device):
                golden = functools.partial(_faithfully, golden)
            call = call._replace(variants=[dataclasses.replace(variant, golden=golden)])
            runner = Runner(call, capture.widened, device)
            # Most calls pass by the tests that earlier ones needed. To try all takes a second wait.
            for depth in dict.fromkeys((kind.depth, _MAX_DEPTH)):
                if (result := screening.passed(runner, policy, capture.assumed, depth)) is not None:
                    kind.depth += depth > kind.depth
                    return result
        except Exception as error:
            dispatch.recover(error)
            kind.is_lacking = not memory.ran_out(error)
        return None

    def summary(self) -> str:
        name, counts = self._name, self._counts
        said = f"goldens ran on {name} for {count(counts['device'] + counts['both'], 'call')}"
        said += f" ({counts['both']:,} of them on the CPU too), and on the CPU for {counts['host']:,}"
        if self._distrusted:
            said += f". The two disagreed on {', '.join(self._distrusted)}, so the CPU decides there"
        return said if counts else ""


def is_audited(number: int) -> bool:
    return number in _FIRST_AUDITS or not number % _AUDIT_EVERY


def _is_narrowed(op: OpOverload, device: torch.device) -> bool:
    """Whether a flag such as TF32 lets the device round this op's float32 operands."""
    arithmetic = backend_flags.for_aten(op_info(op), formats.FLOAT32, backend.profile_of(device.type))
    return arithmetic.format is not formats.FLOAT32


def _faithfully(golden: Callable[..., Any], args: Args, kwargs: Kwargs, context: Context) -> Any:
    with _Faithful(context.device):
        return golden(args, kwargs, context)


class _Faithful(dispatch.HostMode):
    """Keeps a golden at full precision on the device, and refuses any op that could harm the program there.

    The flags are the whole process's, and other threads read them. So an op that they narrow runs in float64.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, info = kwargs or {}, op_info(func)
        operands = tree.found_in(torch.Tensor, (args, kwargs))
        # An index that is out of range stops the process too.
        has_indices = (
            any(x.dtype in (torch.int32, torch.int64) for x in operands[1:]) and not info.is_pointwise
        )
        if (
            func.namespace != "aten"
            or schemas.draws_random(func, args, kwargs)
            or has_indices
            or info.family in _MAY_ASSERT
        ):
            raise NoVerdict(f"{func} is left to the CPU")
        if not (any(x.dtype == torch.float32 for x in operands) and _is_narrowed(func, self._device)):
            return func(*args, **kwargs)
        if info.writes:
            raise NoVerdict(f"{func} is left to the CPU")
        args, kwargs = tree.mapped(lambda x: tensors.widened(x, torch.float64), torch.Tensor, (args, kwargs))
        return tree.mapped(lambda x: tensors.widened(x, torch.float32), torch.Tensor, func(*args, **kwargs))
