"""Runs the node cases of ONNX's backend tests on a runtime."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

from compmode.config import patterns
from compmode.errors import ConfigError
from compmode.onnx.runtime import Runtime
from compmode.reports.outcomes import Outcome
from compmode.workers.process import NoResult

_EXPANDED = "_expanded"
_BFLOAT16_RTOL = 2.0**-6  # as in ONNX's own runner


@functools.cache
def _official() -> dict[str, TestCase]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        state = np.random.get_state()  # ONNX seeds NumPy's own generator for each case
        official = load_model_tests(kind="node")
        np.random.set_state(state)
    return {case.name: case for case in official}


def _unexpanded(case: TestCase) -> onnx.ModelProto:
    """An expanded case holds the body of the function that defines another case's op."""
    model = _official().get(case.name.partition(_EXPANDED)[0], case).model
    assert model is not None
    return model


def cases(include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[tuple[str, TestCase]]:
    """Each with its op. The patterns are globs over ops and case names."""
    found = [(_unexpanded(case).graph.node[0].op_type, case) for case in _official().values()]
    for pattern in (*include, *exclude):
        if not any(patterns.matches(pattern, op, case.name) for op, case in found):
            raise ConfigError(
                f"the pattern {pattern!r} matches no op, such as MatMul, and no case, such as test_abs"
            )
    chosen = [
        (f"{op} (expanded)" if _EXPANDED in case.name else op, case)
        for op, case in found
        if (not include or patterns.matching(include, op, case.name))
        and not patterns.matching(exclude, op, case.name)
    ]
    if not chosen:
        raise ConfigError("every case is excluded")
    return sorted(chosen, key=lambda entry: (entry[0], entry[1].name))


def run(
    runtime: Runtime, chosen: Sequence[tuple[str, TestCase]], progress: Callable[[int, int], None]
) -> list[Outcome]:
    found: list[Outcome] = []
    for op, case in chosen:
        progress(len(found), len(chosen))
        found.append(_outcome(runtime, op, case))
    return found


def _outcome(runtime: Runtime, op: str, case: TestCase) -> Outcome:
    assert case.model is not None
    graph, remark = case.model.graph, ""
    for given, wanted in case.data_sets or ():
        feeds = {value.name: _plain(array) for value, array in zip(graph.input, given, strict=False)}
        try:
            actual = runtime.run(case.model.SerializeToString(), feeds, optimize=True)
        except NoResult as failure:
            status = "unsupported" if failure.how == "declined" else "crashed"
            return Outcome(case.name, op, status, str(failure))
        expected = _plain(list(wanted))
        problem = _difference("output", actual, expected, case)
        if problem:
            from compmode.judge.case import Right  # only a doubtful case needs torch
            from compmode.onnx.nodewise import recheck

            verdict = recheck(runtime, _unexpanded(case), feeds, actual, expected)
            if not isinstance(verdict, Right):
                return Outcome(case.name, op, "wrong", problem)
            remark = verdict.overruled
    return Outcome(case.name, op, "pass", remark)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.array(value, order="C")


def _difference(label: str, actual: Any, expected: Any, case: TestCase) -> str:
    """What is wrong by the case's own tolerances, if anything."""
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        return _between_arrays(label, actual, expected, case)
    if type(actual) is not type(expected):
        return f"{label} is a {type(actual).__name__}; expected a {type(expected).__name__}"
    if expected is None:
        return ""
    if len(actual) != len(expected):
        return f"{label} has {len(actual)} values; expected {len(expected)}"
    pairs = enumerate(zip(actual, expected, strict=True))
    return next(filter(None, (_difference(f"{label}[{place}]", *pair, case) for place, pair in pairs)), "")


def _between_arrays(label: str, actual: Any, expected: Any, case: TestCase) -> str:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return (
            f"{label} is {actual.dtype}{list(actual.shape)}; expected {expected.dtype}{list(expected.shape)}"
        )
    if "float" in expected.dtype.name or "complex" in expected.dtype.name:
        rtol = max(case.rtol, _BFLOAT16_RTOL) if expected.dtype.name == "bfloat16" else case.rtol
        width = np.complex128 if expected.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            bad = ~np.isclose(actual.astype(width), expected.astype(width), rtol, case.atol, equal_nan=True)
    else:
        bad = np.asarray(actual != expected)
    if not bad.any():
        return ""
    first = tuple(int(index) for index in np.argwhere(bad)[0])
    return (
        f"{label}: {int(bad.sum()):,} of {bad.size:,} values differ; "
        f"at {list(first)}: {actual[first]!s}, expected {expected[first]!s}"
    )
