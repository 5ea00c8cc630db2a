import contextlib

import pytest
import torch
from torch import nn
from torch._dynamo import config
from torch.utils.flop_counter import FlopCounterMode

from compmode import MismatchError, UncheckedError, verify
from tests.optional import needs_isolated_recompiles

X = torch.arange(8.0).view(2, 4)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def doubling(graph, _):
    return lambda *args: [output * 2 for output in graph(*args)]


def crashing(graph, _):
    raise RuntimeError("no such kernel")


def sine(x):
    return x.sin()


@pytest.mark.parametrize("limit", ["recompile_limit", "accumulated_recompile_limit"])
def test_models_past_the_limit_are_compiled(limit):
    with config.patch({limit: 1}):
        for width in (2, 3, 4):
            model = nn.Sequential(nn.Linear(4, width))
            with pytest.raises(MismatchError):
                verify([X], model, torch.compile(model, backend=doubling))
        assert getattr(config, limit) == 1


def test_a_part_that_dynamo_gave_up_on_earlier_is_compiled():
    part, rest = torch.compile(sine, backend=doubling), torch.compile(lambda x: x + 1, backend="eager")
    with config.patch(recompile_limit=1):
        part(X.double())
        assert torch.equal(part(X), X.sin())
        with pytest.raises(MismatchError):
            verify([X], lambda x: x.sin() + 1, lambda x: rest(part(x)))


@pytest.mark.parametrize("how", ["force_eager", "eager_on_recompile", "eager_then_compile", "disable"])
def test_it_is_compiled_whatever_the_stance(how):
    with config.patch(disable=True) if how == "disable" else torch.compiler.set_stance(how):
        with pytest.raises(MismatchError):
            verify([X], sine, torch.compile(sine, backend=doubling))
        verify([X], sine, torch.compile(sine, backend="eager"))


def test_a_suppressed_error_is_no_pass():
    compiled = torch.compile(sine, backend=crashing)
    with config.patch(suppress_errors=True):
        compiled(X)
        with pytest.raises(UncheckedError, match=r"(?s)suppress_errors.*no such kernel"):
            verify([X], sine, compiled)


@needs_isolated_recompiles
def test_a_limit_of_its_own_is_no_pass():
    compiled = torch.compile(sine, backend=doubling, recompile_limit=1)
    compiled(X.double())
    with pytest.raises(UncheckedError, match="recompile_limit"):
        verify([X], sine, compiled)


@pytest.mark.parametrize("cause", ["TORCHDYNAMO_DISABLE", "FlopCounterMode"])
def test_what_cannot_be_lifted_is_named(cause, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", str(int(cause == "TORCHDYNAMO_DISABLE")))
    around = FlopCounterMode(display=False) if cause == "FlopCounterMode" else contextlib.nullcontext()
    with around, pytest.raises(UncheckedError, match=cause):
        verify([X], sine, torch.compile(sine, backend=doubling))
