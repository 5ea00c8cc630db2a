import pytest
import torch

import compmode
from compmode import VerifyConfig, verify
from compmode.checkers import PCC, AllCloseValueChecker, AutomaticValueChecker, FullValueChecker, ValueChecker
from tests.optional import needs

X = torch.linspace(-1, 2, 50)


def passes(checker, expected, actual):
    """By `check` and through `verify`, which must agree."""
    answers = set()
    config = VerifyConfig(value_checker=checker)
    for call in (checker.check, lambda a, b: verify([], lambda: a, lambda: b, config)):
        try:
            call(expected, actual)
        except compmode.MismatchError as error:
            answers.add(not isinstance(error, ValueError))
        else:
            answers.add(True)
    (answer,) = answers
    return answer


@pytest.mark.parametrize(
    ("expected", "actual", "automatic", "all_close"),
    [
        (X, X * (1 + 1e-6), True, True),
        (X, X * 2, True, False),
        (X, X.flip(0), False, False),
        (X, X.where(X < 2, torch.nan), False, False),
        (X[:1], X[:1] * 1.001, False, False),
        (torch.arange(99), torch.arange(99) + 1, True, False),
        (X[:0], X[:0], True, True),
        (X, X[None], False, False),
    ],
)
def test_each_checker(expected, actual, automatic, all_close):
    assert passes(AutomaticValueChecker(), expected, actual) == automatic
    assert passes(AllCloseValueChecker(), expected, actual) == all_close
    assert passes(FullValueChecker(), expected, actual) == (automatic and all_close)


@pytest.mark.parametrize("kind", [AutomaticValueChecker, FullValueChecker])
def test_booleans_use_rogers_tanimoto(kind):
    expected = torch.rand(1000) < 0.3
    actual = expected ^ (torch.arange(1000) < 7)
    distance = needs("scipy.spatial.distance").rogerstanimoto(expected, actual)
    assert passes(kind(dissimilarity_threshold=distance * 1.0001), expected, actual)
    assert not passes(kind(dissimilarity_threshold=distance * 0.9999), expected, actual)


def test_a_subclass_gets_the_outputs_as_they_are():
    class SameSigns(ValueChecker):
        def check(self, fw_out, co_out):
            assert fw_out.dtype == torch.bfloat16
            if not torch.equal(fw_out > 0, co_out > 0):
                raise ValueError("a sign differs")

    config = VerifyConfig(value_checker=SameSigns())
    verify([X.bfloat16()], torch.clone, lambda x: x * 9, config)
    with pytest.raises(compmode.MismatchError, match="a sign differs"):
        verify([X.bfloat16()], torch.clone, torch.neg, config)


def test_both_kinds_of_checker_serve_in_both_places():
    verify([X], torch.clone, lambda x: x * 2, VerifyConfig(value_checker=PCC()))
    with compmode.comparison_mode(checker=AutomaticValueChecker()):
        compmode.check(lambda x: x * 2, torch.clone, X)


def test_bad_thresholds():
    with pytest.raises(compmode.ConfigError, match="pcc must be"):
        AutomaticValueChecker(pcc=99)
    with pytest.raises(compmode.ConfigError, match="rtol must be"):
        AllCloseValueChecker(rtol=-1)
