"""Runs a golden as if a device had rounded each of its sub-ops."""

from __future__ import annotations

import dataclasses
import math
import random
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compmode.compat import dispatch, schemas
from compmode.compat.pytree import tree_leaves, tree_map
from compmode.compat.schemas import OpOverload
from compmode.core import formats, tensors
from compmode.core.formats import Format
from compmode.judge import closed_forms
from compmode.judge.case import Arithmetic, AtenCall, GoldenRunner
from compmode.judge.golden_profile import Escapes, GoldenProfile
from compmode.ops import sub_ops
from compmode.ops.info import op_info, role, sub_ops_of
from compmode.ops.noise import LONGEST_WORST_ORDER, PER_TERM, accumulator_of

_BASIC = frozenset(("add", "sub", "rsub", "mul", "div"))
_FEWEST_ARITHMETIC_BITS = 7
_TAPS = 4  # interpolation splits each term among this many neighbours
_SUM_DRIFT = 0.25  # a running sum of n terms is off by about this many ULP times sqrt(n)
_SUM_RANGE = 0.6  # the width of even noise with the same variance as that of such a sum, likewise
_SHORT_SUM = 512  # up to here, the ULPs that a library may be off anyway make up the rest
_PER_ROOT_OF_ORDER, _PER_ORDER = 8.0, 0.7  # likewise, of an elimination; in a large one the pivots grow

Kwargs = Mapping[str, Any]


def _is_strided_float(value: Any) -> bool:
    return tensors.is_float(value) and value.layout == torch.strided


def _floats(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if _is_strided_float(leaf)]


def _on_floats(change: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map(lambda leaf: change(leaf) if _is_strided_float(leaf) else leaf, nested)


class Jitter(sub_ops.SubOpMode):
    """One sample. Values are rounded in the op's format once they depend on its data.

    Values that do not (positions, angles, constants, float32 parameters beside 16-bit data) are taken to be
    worked out in float32, and are narrowed where they meet the data.
    """

    def __init__(
        self,
        arithmetic: Arithmetic,
        dither: Dither,
        profile: GoldenProfile,
        known_sums: dict[Any, list[closed_forms.Noise | None]],
    ) -> None:
        super().__init__()
        self._format = arithmetic.format
        # No device does arithmetic in so few bits: they only hold inputs, and the operands of products.
        self._holds_only = arithmetic.format.bits < _FEWEST_ARITHMETIC_BITS
        self._arithmetic = Arithmetic(formats.BFLOAT16) if self._holds_only else arithmetic
        self._fine = Arithmetic(accumulator_of(arithmetic.format))
        self._dither = dither
        self._profile = profile
        self._known_sums = known_sums  # shared between samples, whose terms have the same sizes
        self._sums_seen = 0
        self._all_is_data = self._widens = False
        self._not_data: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # Inputs as they are stored, and what is made of those alone that are narrower than the arithmetic.
        self._stored: weakref.WeakKeyDictionary[torch.UntypedStorage, Format] = weakref.WeakKeyDictionary()
        self._is_first_op = True
        self._escapes_exactly = False
        # Exact halves must reach a quantizer as they are, or a wrong rounding mode would be excused.
        self._exact_so_far = "quantizes" in profile.roles

    def run(self, runner: GoldenRunner, whole_results: bool) -> Sequence[torch.Tensor]:
        """`whole_results` says that the golden gave only whole numbers."""
        format, inputs = self._format, list(runner.inputs)
        floats = {place: runner.formats[place] for place, x in enumerate(inputs) if _is_strided_float(x)}
        if not format.block and any(stored.bits <= format.bits for stored in floats.values()):
            wider = (inputs[place] for place, stored in floats.items() if stored.bits > format.bits)
            self._not_data.update(tensor.untyped_storage() for tensor in wider)
        else:
            for place in (place for place, stored in floats.items() if stored is not format):
                inputs[place] = self._dither.stored(inputs[place], format)
        self._stored.update({inputs[place].untyped_storage(): stored for place, stored in floats.items()})
        # From one tensor of halves to whole numbers is a rounding or a comparison, and so is exact.
        lone = inputs[0] if len(inputs) == 1 and self._profile.escapes and whole_results else None
        self._escapes_exactly = (
            lone is not None
            and _is_strided_float(lone)
            and not lone.is_complex()
            and not bool((lone * 2).frac().any())
        )
        self._widens = runner.aten is not None  # it is one op, whose narrow inputs meet in its own arithmetic
        # All that a factory such as linspace computes is its data.
        self._all_is_data = runner.aten is not None and not any(x.dim() for x in inputs)
        with Escapes(self._escaping), self:
            return runner.run(inputs)

    def _escaping(self, values: torch.Tensor) -> torch.Tensor:
        """What a golden hands to NumPy: all of its unseen arithmetic is modelled as noise on these values."""
        if self._escapes_exactly:
            return values
        with dispatch.unwatched():
            format, dither = self._arithmetic.format, self._dither
            # Any of its axes may be summed over, one term after another.
            drift = _SUM_DRIFT * math.sqrt(max(values.shape, default=1)) * self._fine.format.eps
            times = math.hypot(1.0, 2 * drift / (format.eps * tensors.library_ulps(format)))
            moved = dither.rounded(dither.rounded(values.detach(), format), format, times)
            return moved * (1 + drift * dither.sign()) if format is self._fine.format else moved

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = schemas.with_tensors(func, args), kwargs or {}
        if (result := self._as_aten(func, args, kwargs)) is not NotImplemented:
            return result
        on_data = self._all_is_data or any(self._is_data(operand) for operand in _floats((args, kwargs)))
        if self._arithmetic.autocast and op_info(func).product and not on_data:
            # Rotary angles are an outer product, for which autocast is switched off.
            on_data = closed_forms.factors(schemas.bind(func, args, kwargs))[0].shape[-1] > 1
        given = [self._stored.get(x.untyped_storage()) for x in _floats((args, kwargs))]
        kept = given[0] if len(set(given)) == 1 else None
        if func.namespace == "prims" or role(func, args, kwargs) != "rounds":
            result = func(*args, **kwargs)
        else:
            arithmetic, kept = self._promoted(func, given, self._arithmetic if on_data else self._fine)
            result = self._compute(func, args, kwargs, arithmetic)
            self._is_first_op = False
        for memory in (tensor.untyped_storage() for tensor in _floats(result)):
            if kept is not None:
                self._stored[memory] = kept
            elif not func.is_view:
                self._stored.pop(memory, None)
        if schemas.family(func) != "lift_fresh" or not self._profile.escapes:
            for tensor in _floats(result):
                (self._not_data.discard if on_data else self._not_data.add)(tensor.untyped_storage())
        return result

    def _promoted(
        self, op: OpOverload, given: Sequence[Format | None], arithmetic: Arithmetic
    ) -> tuple[Arithmetic, Format | None]:
        """A sub-op's arithmetic, given its operands' stored formats, and the one that its result has."""
        narrow = [stored for stored in given if stored and stored.bits < arithmetic.format.bits]
        if not narrow or self._holds_only:
            return arithmetic, None
        widest = max(narrow, key=lambda stored: stored.bits)
        if widest.storage_only and schemas.family(op) in ("mul", "div") and len(narrow) == 1:
            return arithmetic, widest  # a kernel applies that scale later, so the codes stay as they are
        if len(narrow) == len(given) and not (widest.storage_only or arithmetic.is_careful or self._widens):
            return Arithmetic(widest), widest
        return arithmetic, None

    def _is_data(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() not in self._not_data

    def _compute(self, op: OpOverload, args: Any, kwargs: Kwargs, arithmetic: Arithmetic) -> Any:
        pure = schemas.functional(op)
        if pure is not None and pure is not op:
            return self._through(pure, op, args, kwargs, arithmetic)
        shortcut = op_info(op).shortcut if self._arithmetic.uses_shortcuts else None
        parts = shortcut.sub_ops if shortcut else sub_ops_of(op) if pure else None
        if parts is not None and op not in self._opened:
            return self._open(op, parts, args, kwargs)
        if arithmetic.format is not self._fine.format and pure is op:
            args = _on_floats(lambda t: t if self._is_data(t) else self._narrowed(t, arithmetic.format), args)
        if schemas.family(op) in _BASIC and pure is op:
            return self._basic(op, args, kwargs, arithmetic.format)
        if op_info(op).sum:
            return self._sum(AtenCall(op, args, kwargs), arithmetic)
        kernel = None if op_info(op).eliminates else sub_ops.own_kernel(op)
        if kernel is not None and pure is op and op not in self._opened:
            roundings = self._dither.roundings
            result = self._open(op, kernel, args, kwargs)
            if self._dither.roundings > roundings:
                return result
        return self._opaque(op, args, kwargs, arithmetic)

    def _narrowed(self, values: torch.Tensor, format: Format) -> torch.Tensor:
        return values if tensors.fits(values, format) else self._dither.rounded(values, format)

    def _through(
        self, pure: OpOverload, op: OpOverload, args: Any, kwargs: Kwargs, arithmetic: Arithmetic
    ) -> Any:
        """An in-place or `out=` op, by way of its functional twin."""
        outs = schemas.out_arguments(op)
        targets = tree_leaves([kwargs[name] for name in outs] if outs else args[0])
        values = self._compute(pure, args, {k: v for k, v in kwargs.items() if k not in outs}, arithmetic)
        for target, value in zip(targets, tree_leaves(values), strict=True):
            (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
        if schemas.returns_nothing(op):
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _basic(self, op: OpOverload, args: Any, kwargs: Kwargs, format: Format) -> Any:
        dither, name = self._dither, schemas.family(op)
        if self._exact_so_far:
            result = op(*args, **kwargs)
            if _is_strided_float(result) and not result.is_complex() and _is_exact(name, args, format):
                fits = tensors.representable(tensors.widened(result, torch.float64), format)
                self._exact_so_far = bool(fits.all())
                return torch.where(fits, result, dither.rounded(result, format))
            self._exact_so_far = not _is_strided_float(result)
        operands = [dither.scalar(arg, format) if isinstance(arg, float) else arg for arg in args]
        if name not in ("mul", "div") and (len(self._profile.calls) > 1 or self._opened or kwargs):
            # A kernel may scale the terms before it adds them, so it rounds at their size.
            operands = _on_floats(lambda values: dither.rounded(values, format), operands)
        result = _on_floats(lambda values: dither.rounded(values, format), op(*operands, **kwargs))
        if name == "sub" and not kwargs and _holds_masks(args[1]):
            # A row that is masked whole has its mask taken from itself; noise there would only overflow.
            result = result.masked_fill(
                (args[0] == args[1]) & args[1].isfinite() & (args[1] <= -tensors.MASK_SIZE), 0.0
            )
        return result

    def _sum(self, call: AtenCall, arithmetic: Arithmetic) -> Any:
        self._exact_so_far = False
        if self._holds_only and not self._is_first_op and op_info(call.op).product:
            call = AtenCall(
                call.op, _on_floats(lambda x: self._dither.stored(x, self._format), call.args), call.kwargs
            )
        result = call.op(*call.args, **call.kwargs)
        results = list(result) if isinstance(result, tuple) else [result]
        if not _floats(results):
            return result
        self._sums_seen += 1
        key = (self._sums_seen, call.op, *(tensor.shape for tensor in _floats((call.args, results))))
        if key not in self._known_sums:
            self._known_sums[key] = closed_forms.of_sum(call, results, self._for_product(call, arithmetic))
        for place, noise in enumerate(self._known_sums[key]):
            if noise is not None:
                values = results[place]
                moved = values + values.sgn().nan_to_num() * noise.bias * self._dither.sign()
                real = tensors.as_real(moved)
                real += (
                    noise.sigma.unsqueeze(-1) if moved.is_complex() else noise.sigma
                ) * self._dither.signs(real)
                results[place] = self._dither.rounded(moved, arithmetic.format)
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _for_product(self, call: AtenCall, arithmetic: Arithmetic) -> Arithmetic:
        """Beside a narrow input, a factor that the kernel has computed may be cast to the same format."""
        if not op_info(call.op).product or self._holds_only:
            return arithmetic
        factors = closed_forms.factors(schemas.bind(call.op, call.args, call.kwargs))
        given = [self._stored.get(factor.untyped_storage()) for factor in factors]
        stored = max(filter(None, given), key=lambda format: format.bits, default=arithmetic.format)
        if stored.bits >= arithmetic.narrowest.bits or stored.block:
            return arithmetic
        if arithmetic.is_careful and not stored.storage_only:  # it says for itself what they are cast to
            return arithmetic
        if all(given) and stored.storage_only and not all(tensors.fits(factor, stored) for factor in factors):
            return arithmetic  # they were scaled first
        return dataclasses.replace(arithmetic, matmul=stored, convolution=stored)

    def _opaque(self, op: OpOverload, args: Any, kwargs: Kwargs, arithmetic: Arithmetic) -> Any:
        """Any stable algorithm gives nearly the exact result of nearly the same inputs."""
        self._exact_so_far = False
        dither, format, family = self._dither, arithmetic.format, schemas.family(op)
        named = schemas.bind(op, args, kwargs)
        pointwise = op_info(op).is_pointwise
        longest = 1 if pointwise else _longest_sum(named)
        # Sums run in at least float32, so their length matters little to a 16-bit op.
        sums = format if arithmetic.trait("accumulator", family) else self._fine.format
        unit = sums.eps / (format.eps * tensors.library_ulps(format))
        resamples = op_info(op).resamples
        width = _SUM_RANGE if longest > _SHORT_SUM else _SUM_DRIFT
        ulps = 2 * longest if resamples else width * math.sqrt(longest)
        if eliminates := op_info(op).eliminates:
            order = max(max(x.shape[-2:], default=1) for x in _floats(named))
            ulps = max(_PER_ROOT_OF_ORDER * math.sqrt(order), _PER_ORDER * order)
        times = math.hypot(1.0, unit * ulps)

        def moved(values: torch.Tensor) -> torch.Tensor:
            if pointwise:  # the factor stands for a rounded constant, as in exp2(x * log2(e))
                return dither.rounded(values * dither.factor(format), format)
            return dither.shaken(values, format, times)

        def argument(name: str, value: Any) -> Any:
            if name == "grid":  # 1 is added to it, and the sum is scaled to the image and shifted
                return dither.shaken(value + 1, format, math.sqrt(3)) - 1
            if name in schemas.written(op):
                return _on_floats(lambda values: values.copy_(moved(values)), value)
            return (
                dither.scalar(value, self._fine.format)
                if isinstance(value, float)
                else _on_floats(moved, value)
            )

        positional = [argument(name, value) for name, value in zip(named, args, strict=False)]
        result = op(*positional, **{name: argument(name, value) for name, value in kwargs.items()})
        for values in _floats([named[name] for name in schemas.written(op)] or result):
            values.copy_(
                dither.rounded(values, format) if pointwise else dither.shaken(values, format, times)
            )
        if family == "reciprocal" and format.tiny == formats.FLOAT32.tiny and not result.is_complex():
            result.masked_fill_(result.abs() < format.tiny, 0)  # what it divides by may have overflowed
        # A long sum loses its small terms, and later passes repeat an early one's error: both are a bias.
        bias = ulps if eliminates else math.sqrt(longest) * (longest > LONGEST_WORST_ORDER and not resamples)
        if op_info(op).sums_inside and not arithmetic.is_careful:  # so is the rounding of equal terms
            bias += longest * closed_forms.repeated_share(_floats(named)[0], with_zeros=True)
        if bias:
            bias *= _SUM_DRIFT * self._fine.format.eps
            for values in _floats([named[name] for name in schemas.written(op)] or result):
                values *= 1 + bias * dither.sign()
        if resamples:
            self._misplace(_floats(named), _floats(result), longest)
        if arithmetic.trait("atomics", family) and not schemas.written(op):
            self._add_atomically(op, args, kwargs, _floats(result)[0], format)
        return result

    def _add_atomically(
        self, op: OpOverload, args: Any, kwargs: Kwargs, total: torch.Tensor, format: Format
    ) -> None:
        """The terms are a backward op's gradient, or all of another op's operands."""
        count = 1 if "backward" in schemas.family(op) else len(args)
        size, weights = (
            _floats(op(*_on_floats(change, args[:count]), *args[count:], **kwargs))[0]
            .abs()
            .nan_to_num(0.0, 0.0)
            for change in (torch.abs, torch.ones_like)
        )
        terms = weights.clamp(min=max(1, args[0].numel() / max(1, total.numel()))) * _TAPS
        total += size * terms.sqrt() * (2 * PER_TERM * format.eps) * self._dither.signs(total)
        total += size * closed_forms.swamped_share(terms, format) * self._dither.sign()

    def _misplace(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], size: int) -> None:
        """A position is rounded at the scale of the image's size, so even a weight of zero is off."""
        if operands[0].dim() < 3 or operands[0].is_complex():
            return
        typical = operands[0].flatten(2).abs().mean(-1) * (size * self._fine.format.eps / 2)
        for place, values in enumerate(results):
            noise = typical
            if len(operands) == 3 and values.shape == operands[2].shape and (place or len(results) == 1):
                # The grid's gradient: over the channels, gradient times pixel times the image's size
                noise = (typical * operands[1].flatten(2).abs().mean(-1)).sum(1, keepdim=True) * size
            values += noise.view(*noise.shape, *[1] * (values.dim() - 2)) * self._dither.signs(values)


def _holds_masks(values: Any) -> bool:
    return (
        _is_strided_float(values) and not values.is_complex() and bool((values <= -tensors.MASK_SIZE).any())
    )


def _longest_sum(named: Kwargs) -> int:
    """A guess: the reduced axes of a reduction, or else the longest axis of any operand."""
    source, dims = named.get("self"), named.get("dim")
    if isinstance(source, torch.Tensor) and source.dim() and "keepdim" in named:
        listed = [dims] if isinstance(dims, int) else dims or range(source.dim())
        return math.prod(source.shape[dim] for dim in listed)
    if named.get("reduction"):
        return max(tensor.numel() for tensor in _floats(named))
    return max((max(tensor.shape, default=1) for tensor in _floats(named)), default=1)


def _is_exact(name: str, args: Any, format: Format) -> bool:
    """Whether every way of doing this op gives the exact result wherever the format can hold it."""
    operands = [torch.as_tensor(arg, dtype=torch.float64) for arg in args]
    if name == "div":  # it may be done through the reciprocal
        return bool(tensors.is_power_of_two(operands[1]).all())
    return all(tensors.fits(operand, format) for operand in operands)


class Dither:
    """Moves values as rounding to some format might. `gain` makes the ULP that many times coarser."""

    def __init__(self, seed: int, gain: float) -> None:
        self.gain = gain
        self.roundings = 0
        self._seed = seed
        self._random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)

    def _gaps(self, values: torch.Tensor, format: Format, times: float) -> torch.Tensor:
        self.roundings += 1
        size = values.abs().unsqueeze(-1) if values.is_complex() else values
        return tensors.ulp(size, format).mul_(times * self.gain * tensors.library_ulps(format))

    def rounded(self, values: torch.Tensor, format: Format, times: float = 1.0) -> torch.Tensor:
        """Rounds on a randomly stretched grid. As in real rounding, equal values and zeros stay so."""
        wide = _workable(values)
        stretch = 2.0 ** -self._random.random()
        stretched = wide * stretch
        gaps = self._gaps(stretched, format, times)
        moved = tensors.as_real(stretched).div_(gaps).round_().mul_(gaps).div_(stretch)
        return stretched.to(values.dtype) if math.isfinite(moved.sum()) else _restored(moved, wide, values)

    def shaken(self, values: torch.Tensor, format: Format, times: float = 1.0) -> torch.Tensor:
        """Adds independent noise of up to half a ULP, `times` over, to every value but zero."""
        wide = _workable(values)
        real = tensors.as_real(wide)
        noise = torch.rand(real.shape, generator=self._generator, dtype=real.dtype).sub_(0.5)
        nonzero = (wide != 0).unsqueeze(-1) if wide.is_complex() else wide != 0
        return _restored(real + noise * self._gaps(wide, format, times) * nonzero, wide, values)

    def stored(self, values: torch.Tensor, format: Format) -> torch.Tensor:
        """An input converted to `format`. MX blocks follow the summed axis, which may be either."""
        if format.name.startswith("mx") and values.dim() > 1 and self._seed % 2:
            return self.rounded(values.mT, format).mT
        return self.rounded(values, format)

    def factor(self, format: Format) -> float:
        """1, off by as much as rounding a constant can put it."""
        return 1 + self._random.uniform(-0.5, 0.5) * format.eps * self.gain

    def scalar(self, value: float, format: Format) -> float:
        exact = bool(tensors.representable(torch.tensor(value, dtype=torch.float64), format))
        return value if exact else value * self.factor(format)

    def sign(self) -> float:
        return self._random.choice((-self.gain, self.gain))

    def signs(self, like: torch.Tensor) -> torch.Tensor:
        """Plus or minus `gain`: a known standard deviation shows in a single sample."""
        coins = torch.randint(2, like.shape, generator=self._generator, dtype=like.dtype)
        return coins.mul_(2 * self.gain).sub_(self.gain)


def _workable(values: torch.Tensor) -> torch.Tensor:
    return values if formats.of_dtype(values.dtype).bits >= 24 else tensors.widened(values, torch.float32)


def _restored(moved: torch.Tensor, wide: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In the dtype and layout of `like`, and unmoved wherever moving overflowed."""
    result = torch.empty_like(wide)
    torch.where(moved.isfinite(), moved, tensors.as_real(wide), out=tensors.as_real(result))
    return result.to(like.dtype)
