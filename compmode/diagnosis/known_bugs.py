"""The usual ways to get one ATen op wrong, as functions to run in its place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from compmode.diagnosis.evidence import Cause
from compmode.ops.ambiguity import Named
from compmode.ops.info import OpInfo

TILE = 32

Op = Callable[..., Any]  # takes keywords that replace the call's own


class Bug(NamedTuple):
    cause: Cause
    run: Callable[[Op, Named], Any]


def _bug(name: str, text: str, run: Callable[[Op, Named], Any]) -> Bug:
    return Bug(Cause(name, text), run)


def _unary(name: str, text: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Bug:
    return _bug(name, text, lambda op, named: function(named["self"]))


def _with(name: str, text: str, **changes: Any) -> Bug:
    return _bug(name, text, lambda op, named: op(**changes))


def _halves_away(x: torch.Tensor) -> torch.Tensor:
    return (x.abs() + 0.5).floor() * x.sign()


_TRUNCATES = _unary("rounding mode", "it truncates toward zero", torch.trunc)
_ROUNDS = _unary("rounding mode", "it rounds to nearest", torch.round)
_FIXED = {
    "round": [
        _unary("rounding mode", "it rounds halves away from zero, not to even", _halves_away),
        _unary("rounding mode", "it rounds halves up, not to even", lambda x: (x + 0.5).floor()),
        _TRUNCATES,
        _unary("rounding mode", "it rounds down", torch.floor),
    ],
    "floor": [_TRUNCATES, _ROUNDS],
    "ceil": [_TRUNCATES, _ROUNDS],
    "floor_divide": [
        _bug(
            "rounding mode",
            "the division truncates toward zero",
            lambda op, n: torch.div(n["self"], n["other"], rounding_mode="trunc"),
        )
    ],
    "remainder": [
        _bug(
            "rounding mode",
            "the remainder takes the dividend's sign",
            lambda op, n: torch.fmod(n["self"], n["other"]),
        )
    ],
    "gelu": [
        _with("approximation", "GELU is the tanh approximation", approximate="tanh"),
        _with("argument", "GELU is exact, though the tanh form was asked for", approximate="none"),
        _unary(
            "approximation",
            "GELU is the approximation x * sigmoid(1.702 x)",
            lambda x: x * (1.702 * x).sigmoid(),
        ),
    ],
    "gelu_backward": [
        _with("approximation", "it is the gradient of GELU's tanh approximation", approximate="tanh")
    ],
    "silu": [_unary("approximation", "SiLU is approximated by hardswish", F.hardswish)],
    "sigmoid": [_unary("approximation", "sigmoid is approximated by hardsigmoid", F.hardsigmoid)],
    "threshold_backward": [
        _bug(
            "boundary",
            "the gradient passes at the threshold itself",
            lambda op, n: n["grad_output"] * (n["self"] >= n["threshold"]),
        )
    ],
    "max_pool2d_with_indices": [
        _bug("padding", "the padding counts as zeros", lambda op, n: op(self=_zero_padded(n), padding=[0, 0]))
    ],
}
_BOUNDARIES = {"lt": torch.le, "le": torch.lt, "gt": torch.ge, "ge": torch.gt}
_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPTIONAL_TENSORS = ("bias", "weight", "attn_mask", "attn_bias", "min", "max")
_NORMALIZES = ("_softmax", "_log_softmax")  # they keep the axis that they sum over
_SWITCHES = ("is_causal", "count_include_pad", "align_corners", "descending", "largest", "ceil_mode")


def _zero_padded(named: Named) -> torch.Tensor:
    rows, columns = (list(named["padding"]) * 2)[:2]
    return F.pad(named["self"], (columns, columns, rows, rows))


def bugs_of(info: OpInfo, named: Named) -> Iterator[Bug]:
    family = info.family
    yield from _FIXED.get(family, ())
    if family in _BOUNDARIES:
        other = _BOUNDARIES[family]
        text = f"a comparison is off by one: {_SYMBOLS[other.__name__]} stands for {_SYMBOLS[family]}"
        yield _bug("boundary", text, lambda op, n: other(n["self"], n["other"]))
    if family in ("tril", "triu"):
        for shift in (1, -1):
            yield _with(
                "boundary", f"the mask's diagonal is off by {shift:+d}", diagonal=named["diagonal"] + shift
            )
    if (
        family == "_to_copy"
        and named["self"].is_floating_point()
        and not (named["dtype"] or torch.float).is_floating_point
    ):
        yield _bug(
            "rounding mode",
            "the cast rounds to nearest instead of truncating",
            lambda op, n: op(self=n["self"].round()),
        )
    if named.get("rounding_mode") == "floor":
        yield _with("rounding mode", "the division truncates toward zero", rounding_mode="trunc")
    yield from _arguments(family, named)
    yield from _addressing(family, named)
    yield from _reductions(info, named)
    yield from _ties(family, named)


def _arguments(family: str, named: Named) -> Iterator[Bug]:
    for name, value in named.items():
        if name in _OPTIONAL_TENSORS and value is not None and (name != "weight" or "norm" in family):
            yield _with("argument", f"the {name} of {family} is ignored", **{name: None})
        elif name in _SWITCHES:
            yield _with(
                "padding" if "pad" in name else "argument",
                f"{family} acts as if {name} were {not value}",
                **{name: not value},
            )
        elif name == "correction":
            biased = value is None or value
            text = (
                "the variance divides by n, not n - 1" if biased else "the variance divides by n - 1, not n"
            )
            yield _with("argument", text, correction=0 if biased else 1)
        elif name == "ignore_index" and bool((named["target"] == value).any()):
            yield _bug(
                "argument",
                "ignore_index is ignored: its targets count as class 0",
                lambda op, n: op(target=n["target"] * (n["target"] != n["ignore_index"])),
            )
    if "ignore_index" in named and named["reduction"] == 1 and family.endswith("forward"):
        yield _bug(
            "divisor",
            "the mean counts the ignored targets too",
            lambda op, n: (op(reduction=2)[0] / n["target"].numel(), op()[1]),
        )
    if family in ("addmm", "baddbmm"):
        yield _with("argument", "the bias is not added", beta=0)


def _addressing(family: str, named: Named) -> Iterator[Bug]:
    if family == "convolution" and any(named["padding"]) and not named["transposed"]:
        for side in ("after", "before"):
            pads = [
                n
                for pad in named["padding"][::-1]
                for n in ((0, 2 * pad) if side == "after" else (2 * pad, 0))
            ]
            run = functools.partial(_padded_by, pads)
            yield _bug("argument", f"all of the padding goes {side} the image", run)
    if family == "embedding":
        for bits in (bits for bits in (15, 16, 31, 32) if named["weight"].numel() > 2**bits):
            run = functools.partial(_wrapping_offsets, bits)
            yield _bug("index limit", f"offsets into the table wrap around at {bits} bits", run)
    if family in ("sort", "topk") and named["self"].is_floating_point():
        yield _bug("precision", "the keys are compared in bfloat16", _by_narrow_keys)


def _padded_by(pads: list[int], op: Op, named: Named) -> Any:
    rank = named["input"].dim() - 2
    return op(input=F.pad(named["input"], (pads * rank)[: 2 * rank]), padding=[0] * rank)


def _wrapping_offsets(bits: int, op: Op, named: Named) -> Any:
    width = named["weight"].shape[1]
    return named["weight"].flatten()[(named["indices"].unsqueeze(-1) * width + torch.arange(width)) % 2**bits]


def _by_narrow_keys(op: Op, named: Named) -> Any:
    indices = op(self=named["self"].bfloat16())[1]
    return named["self"].gather(named["dim"], indices), indices


def _reduced_axis(info: OpInfo, named: Named) -> int | None:
    if info.product:
        return -1
    rank, dims = named["self"].dim(), named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or ([0] if rank == 1 else [])
    return dims[0] if len(dims) == 1 and rank else None


def _reductions(info: OpInfo, named: Named) -> Iterator[Bug]:
    family, operand = info.family, info.reduces
    if not operand or (dim := _reduced_axis(info, named)) is None:
        return
    length = named[operand].shape[dim]
    ragged, noun = length % TILE, "the sum" if info.product else f"the {family.strip('_')}"
    # Where the terms are all alike, as in a count, nothing tells which of them is missing.
    varies = length > 1 and bool((named[operand] != named[operand].narrow(dim, 0, 1)).any())
    if varies and family not in ("var", "var_mean", *_NORMALIZES):
        nothing = -math.inf if family in ("amax", "max", "topk") else 0

        def first(count: int, op: Op, n: Named) -> Any:
            return op(**{operand: n[operand].index_fill(dim, torch.arange(count, length), nothing)})

        yield _bug("terms", f"{noun} misses its last term", functools.partial(first, length - 1))
        if ragged and length > TILE:
            text = f"{noun} misses its last {ragged} terms: it covers only whole {TILE}-wide tiles"
            yield _bug("terms", text, functools.partial(first, length - ragged))
    if varies and family == "sum" and named["self"].dim() > 1:
        for wraps in (False, True):
            run = functools.partial(_one_more, dim, wraps)
            yield _bug("terms", "the sum takes one term too many, from the next row", run)
    if family == "mean":
        yield _bug("divisor", "it is a sum, not a mean", lambda op, n: op() * length)
    # A maximum that starts from zero gives just what one over padding would.
    if ragged and not info.product and family not in ("topk", "max", "amax", "linalg_vector_norm"):
        for value in (1.0,) if family == "sum" else (0.0, 1.0):
            text = (
                f"{noun} includes the {TILE - ragged} values of {value:g} that pad its last {TILE}-wide tile"
            )
            yield _bug("padding", text, functools.partial(_over_padding, family, dim, value, False))
            if family.startswith("var") or (family == "mean" and value):
                yield _bug("padding", text, functools.partial(_over_padding, family, dim, value, True))


def _one_more(dim: int, wraps: bool, op: Op, named: Named) -> Any:
    values, result = named["self"], op()
    following = values.movedim(dim, -1)[..., 0].flatten().roll(-1)
    following[-1] *= wraps
    return result + following.reshape(result.shape)


def _over_padding(family: str, dim: int, value: float, true_length: bool, op: Op, named: Named) -> Any:
    values = named["self"]
    length = values.shape[dim]
    padded = F.pad(values.movedim(dim, -1), (0, -length % TILE), value=value).movedim(-1, dim)
    if not true_length:
        result = op(self=padded)
        return result.narrow(dim, 0, length) if family in _NORMALIZES else result
    if family == "mean":
        return op(self=padded) * (padded.shape[dim] / length)
    right = op()
    variance = (padded - values.mean(dim, keepdim=True)).square().sum(dim) / length
    return variance.reshape(right.shape) if family == "var" else (variance.reshape(right[0].shape), right[1])


def _ties(family: str, named: Named) -> Iterator[Bug]:
    if family not in ("argmax", "argmin", "max", "min", "sort") or "dim" not in named:
        return

    def later(op: Op, n: Named) -> Any:
        values, dim = (n["self"].flatten(), 0) if n["dim"] is None else (n["self"], n["dim"])
        result, last = op(self=values.flip(dim)), values.shape[dim] - 1
        return (result[0], last - result[1]) if isinstance(result, tuple) else last - result

    yield _bug("ties", "ties go to the later index", later)


def left_out(info: OpInfo, named: Named) -> Iterator[Bug]:
    """A sub-op of the golden that the kernel may simply not have."""
    family = info.family
    if family in ("add", "sub", "mul", "div") and "other" in named:
        other = named["other"]
        verb = {"add": "adds", "sub": "subtracts", "mul": "multiplies by", "div": "divides by"}[family]
        what = f"a tensor of shape {list(other.shape)}" if isinstance(other, torch.Tensor) else f"{other:.6g}"
        text = f"the golden's step that {verb} {what} is missing"
        yield _bug("step missing", text, lambda op, n: n["self"].to(op().dtype).expand_as(op()).clone())
    elif family in ("relu", "clamp", "clamp_min", "clamp_max", "masked_fill", "abs", "neg") or (
        family in ("sum", "mean") and named.get("keepdim")
    ):
        yield _unary("step missing", f"the golden's {family} is missing", torch.clone)
