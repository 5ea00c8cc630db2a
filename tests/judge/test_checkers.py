import pytest
import torch

import compmode
from compmode.checkers import PCC, ULP, AllClose, Comparison, Exact, Result

NAN, INF = torch.nan, torch.inf


def compare(checker, actual, golden, dtype=torch.float32):
    return bool(
        checker(
            Comparison(
                actual=torch.tensor(actual, dtype=dtype), golden=torch.tensor(golden, dtype=torch.float64)
            )
        )
    )


@pytest.mark.parametrize(
    ("actual", "golden", "ok"),
    [
        ([1, 2, 4], [1, 2, 4], True),
        ([1, 4, 2], [1, 2, 4], False),
        ([1, 2, 4, NAN], [1, 2, 4, NAN], True),
        ([1, 2, 4, NAN], [1, 2, 4, 0], False),
        ([NAN, NAN], [1, 2], False),
        ([1, 2, 4, INF], [1, 2, 4, INF], True),
        ([1, 2, 4, -INF], [1, 2, 4, INF], False),
        ([3, 3, 3], [3, 3, 3], True),
        ([4, 4, 4], [3, 3, 3], False),
        ([0, 0, 0], [1, 2, 4], False),
        ([1, 2, 4], [0, 0, 0], False),
        ([0.1], [0.1], True),
        ([0.2], [0.1], False),
        ([5, 90], [1, 2], False),
        ([1e30, 2e30, 4e30], [1e30, 2e30, 4e30], True),
        ([], [], True),
    ],
)
def test_pcc_is_sound(actual, golden, ok):
    assert compare(PCC(), actual, golden) is ok


@pytest.mark.parametrize(
    ("checker", "ok"),
    [
        (Exact(), False),
        (ULP(1), False),
        (ULP(2), True),
        (AllClose(1e-2, 0), False),
        (AllClose(2e-2, 0), True),
    ],
)
def test_two_ulps_off(checker, ok):
    assert compare(checker, [1 + 2**-6], [1], torch.bfloat16) is ok


@pytest.mark.parametrize("checker", [Exact(), ULP(9), AllClose(1, 1), PCC(0.1)])
def test_integers_never_pass_through_floats(checker):
    golden = torch.tensor([2**60, 5, 9])
    assert not checker(Comparison(actual=golden + torch.tensor([1, 0, 0]), golden=golden))


def doubled(name, **options):
    return compmode.operation(golden=torch.exp, name=name, **options)(lambda x: x.exp() * 2)


def test_checker_per_pattern_and_per_op():
    x = torch.randn(9)
    with compmode.comparison_mode(checker={"loose*": "pcc:0.99"}) as run:
        doubled("loose")(x), doubled("strict")(x), doubled("own", checker=PCC())(x)
    assert [m.op for m in run.mismatches] == ["strict"]


def asserting(comparison):
    torch.testing.assert_close(comparison.actual, comparison.golden, check_dtype=False)


@pytest.mark.parametrize(
    ("checker", "said"),
    [
        (lambda c: Result(False, f"no, {c.op}"), "no, op"),
        (lambda c: False, "rejected by"),
        (asserting, "not close"),
    ],
)
def test_own_checker(checker, said):
    with compmode.comparison_mode(checker=checker) as run:
        doubled("op")(torch.randn(9))
    assert said in run.culprits[0].detail


@pytest.mark.parametrize("checker", [lambda c: None, lambda c: 1 / 0, lambda c: "fine"])
def test_a_checker_with_no_answer_is_no_pass(checker):
    with compmode.comparison_mode(checker=checker) as run:
        doubled("op")(torch.randn(9))
    assert (run.checked, run.ok) == (0, False)
    assert "its checker" in run.unchecked[0].reason


def test_a_chosen_checker_judges_drift_too():
    x = torch.randn(256, device="sim", dtype=torch.bfloat16)
    with compmode.comparison_mode(checker="pcc") as run:
        for _ in range(12):
            x = (x * 3).sin()
    assert not run.culprits
    assert run.mismatches[0].level == "global"
