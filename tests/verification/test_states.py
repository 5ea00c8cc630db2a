import collections
import copy
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from compmode import ConfigError, MismatchError, UncheckedError, verify

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def fails(match=None):
    return pytest.raises(MismatchError, match=match)


@pytest.mark.parametrize("hide", [lambda m: lambda x: m(x), lambda m: functools.partial(m.forward)])
def test_buffers_behind_a_function_are_compared(hide):
    model = nn.BatchNorm1d(16)
    twin = copy.deepcopy(model)
    verify([X], model, hide(twin))
    verify([X], hide(model), hide(twin))
    twin.momentum = 0.5
    with fails("running_mean"):
        verify([X], model, hide(twin))
    with fails("after the call"):
        verify([X], model, lambda x: nn.functional.batch_norm(x, None, None, model.weight, model.bias, True))


def test_buffers_out_of_sight_are_no_pass_unless_in_eval_mode():
    model, mean, variance = nn.BatchNorm1d(16), torch.zeros(16), torch.ones(16)
    with pytest.raises(UncheckedError, match=r"buffer .* changes.*eval\(\)"):
        verify([X], model, lambda x: nn.functional.batch_norm(x, mean, variance, training=True))
    verify([X], model.eval(), lambda x: nn.functional.batch_norm(x, mean, variance))


def appending(x, cache):
    cache.append(x * 2)
    return x + 1


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_cache_among_the_inputs(kind):
    cache = kind()
    verify([X, cache], appending, appending)
    assert len(cache) == 1
    with fails(r"only the framework model leaves input\[1\]\[0\]"):
        verify([X, kind()], appending, lambda x, cache: x + 1)
    with fails("only the compiled model leaves"):
        verify([X, kind()], lambda x, cache: x + 1, appending)
    with fails("only the compiled model leaves"):
        verify([kind([X])], lambda cache: cache.pop() + 1, lambda cache: cache[0] + 1)


def test_arrays_and_numbers_among_the_inputs():
    def in_place(array, counts):
        array += 1
        counts["calls"] += 1
        return torch.from_numpy(array * 2)

    verify([np.ones(3, "f"), {"calls": 0}], in_place, in_place)
    with fails(r"input\[0\] after the call"):
        verify([np.ones(3, "f"), {"calls": 0}], in_place, lambda a, counts: in_place(a.copy(), counts))
    with fails("calls"):
        verify([np.ones(3, "f"), {"calls": 0}], in_place, lambda a, counts: in_place(a, dict(counts)))


@pytest.mark.parametrize("wrong", [{"n": 99.0}, {"n": None}, {"n": "3"}, {}])
def test_attributes_of_an_output_object(wrong):
    def giving(**attributes):
        return lambda x: types.SimpleNamespace(y=x + 1, **attributes)

    verify([X], giving(n=3.0), giving(n=3.0))
    verify([X], giving(n=3.0), lambda x: x + 1)
    with fails(r"output\.n"):
        verify([X], giving(n=3.0), giving(**wrong))


def test_nones_keep_their_places_or_are_left_out():
    verify([X], lambda x: (None, x + 1), lambda x: [None, x + 1])
    verify([X], lambda x: (None, x + 1), lambda x: x + 1)
    with fails("places of outputs"):
        verify([X], lambda x: (None, x + 1), lambda x: (x + 1, None))
    with fails("names of outputs"):
        verify(
            [X], lambda x: types.SimpleNamespace(a=None, b=x), lambda x: types.SimpleNamespace(a=x, b=None)
        )


class Cache:
    keys, calls = None, 0


class SlottedCache:
    __slots__ = ("calls", "keys")

    def __init__(self):
        self.keys, self.calls = None, 0


class Caching(nn.Module):
    def __init__(self, cache, factor=1):
        super().__init__()
        self.caches, self.factor = {"first": [cache]}, factor

    def forward(self, x):
        cache = self.caches["first"][0]
        cache.calls += 1
        seen = x if cache.keys is None else torch.cat([cache.keys, x])
        cache.keys = seen * self.factor
        return seen.sum(0)


@pytest.mark.parametrize("kind", [Cache, SlottedCache])
def test_state_in_a_plain_object_advances_once_and_is_compared(kind):
    model = Caching(kind())
    verify([X], model, torch.compile(model, backend="eager"))
    verify([X], lambda x: model(x), model)
    cache = model.caches["first"][0]
    assert (cache.calls, len(cache.keys)) == (2, 16)
    with fails(r"attribute .*keys"):
        verify([X], Caching(kind()), Caching(kind(), factor=2))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.own[0]) + self.own[1].random() + self.own[2].random()


def test_a_module_with_generators_of_its_own():
    model, plain = Noisy(), Noisy()
    verify([X], model, model)
    plain(X)
    assert torch.equal(model(X), plain(X))


def test_a_deque_output():
    verify([X], lambda x: collections.deque([x + 1]), lambda x: collections.deque([x + 1]))
    with fails(r"output\[0\]"):
        verify([X], lambda x: collections.deque([x + 1]), lambda x: collections.deque([x + 2]))


def test_a_lazy_module_is_told_to_run_once():
    model = nn.LazyLinear(3)
    with pytest.raises(ConfigError, match="call the model once first"):
        verify([X], model, model)
    model(X)
    verify([X], model, model)
