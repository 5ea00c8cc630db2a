"""The rules under test. Each takes a trial, and says whether it would raise an alarm."""

import enum
from functools import partial

import torch

from .kernel import Trial


class Grade(enum.Enum):
    RIGHT = "passes"
    IMPRECISE = "imprecise"
    WRONG = "fails"
    UNCHECKED = "unchecked"


def grade(run, calls: int = 1) -> Grade:
    """Of a run that should have checked so many calls."""
    if run.culprits:
        return Grade.WRONG
    if run.unchecked or run.checked < calls:
        return Grade.UNCHECKED
    return Grade.IMPRECISE if getattr(run, "imprecise", []) else Grade.RIGHT


def graded_as_wrapped_op(trial: Trial, placed=lambda kernel, args: (kernel, args)) -> Grade:
    """`placed` may put the kernel and its arguments on another device."""
    import compmode

    kernel = trial.kernel
    function, args = placed(kernel.kernel, trial.fresh_args())
    op = compmode.operation(golden=kernel.golden, mutates=kernel.mutates)(function)
    with compmode.comparison_mode(diagnose=0) as run:
        op(*args)
    if (graded := grade(run)) is Grade.UNCHECKED:
        raise RuntimeError(f"{trial} was not checked: {run.unchecked}")
    return graded


def flagged_by_compmode(trial: Trial) -> bool:
    return graded_as_wrapped_op(trial) is Grade.WRONG


def flagged_by_pcc(trial: Trial, threshold: float) -> bool:
    return _any_result(trial, lambda got, wide, _: not _pcc(got, wide.to(got.dtype)) >= threshold)


def flagged_by_assert_close(trial: Trial) -> bool:
    def fails(got, wide, _):
        try:
            torch.testing.assert_close(got, wide.to(got.dtype), equal_nan=True)
        except AssertionError:
            return True
        return False

    return _any_result(trial, fails)


def flagged_by_twice_the_reference(trial: Trial) -> bool:
    return _any_result(trial, lambda got, wide, same: _max_error(got, wide) > 2 * _max_error(same, wide))


BASELINES = {
    "PCC >= 0.9999": partial(flagged_by_pcc, threshold=0.9999),
    "PCC >= 0.99": partial(flagged_by_pcc, threshold=0.99),
    "`torch.testing.assert_close`": flagged_by_assert_close,
    "largest error at most twice the same-dtype CPU golden's": flagged_by_twice_the_reference,
}


def rate(count: int, total: int) -> str:
    return f"{count / total:.1%} ({count}/{total})" if total else "no trials"


def _any_result(trial, fails):
    """Apply a baseline to the outputs and the written arguments. Each gets a shape check for free."""
    got = trial.results(trial.kernel.kernel, trial.fresh_args())
    wide = _golden(trial, torch.float64)
    try:
        same = trial.results(trial.kernel.golden, trial.fresh_args())
    except TypeError:
        if trial.dtype != torch.bfloat16:
            raise
        # NumPy has no bfloat16.
        same = [result.to(torch.bfloat16) for result in _golden(trial, torch.float32)]
    return any(g.shape != w.shape or fails(g, w, s) for g, w, s in zip(got, wide, same, strict=True))


def _golden(trial, dtype):
    args = tuple(
        arg.to(dtype) if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg
        for arg in trial.fresh_args()
    )
    return trial.results(trial.kernel.golden, args)


def _pcc(a, b):
    a, b = a.double().flatten(), b.double().flatten()
    finite = b.isfinite()
    if not torch.allclose(a[~finite], b[~finite], equal_nan=True):
        return 0.0
    a, b = a[finite], b[finite]
    if torch.equal(a, b):
        return 1.0
    if a.min() == a.max() or b.min() == b.max():
        # A constant has no correlation. Falling back on closeness spares the rule an unfair alarm.
        return float(torch.allclose(a, b, rtol=1e-2, atol=1e-4))
    return float(torch.corrcoef(torch.stack([a, b]))[0, 1])


def _max_error(got, wide):
    if got.shape != wide.shape or got.numel() == 0:
        return 0.0
    if not got.is_floating_point():
        # Subtract first: float64 cannot tell large integers apart.
        return float((got.long() - wide.long()).double().abs().max())
    got, wide = got.double(), wide.double()
    agree = (got == wide) | (got.isnan() & wide.isnan())
    return float((got - wide).abs().masked_fill(agree, 0).nan_to_num(torch.inf, torch.inf).max())
