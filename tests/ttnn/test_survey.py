"""Every carried golden that can be called with plain tensors and numbers, behind its real op.

The healthy kernel is the golden itself, run by TT-NN's own conventions in float32 and then rounded. So this
shows that compmode calls each golden as TT-NN does, not that the golden agrees with the device's kernel.
"""

import os
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

import compmode
from tests.optional import needs
from tests.ttnn.host import checked, overwrite, row_major, ttnn

# Imported once TT-NN is known to be there.
overloads_of = needs("compmode.backends.ttnn.invocation").overloads_of

WRONG_EVERY = 1 if os.environ.get("WHOLE_SURVEY") else 10  # a failure is slow to explain
SHAPE = (1, 1, 8, 8)
PLAIN = {"int": 1, "float": 0.75, "bool": False}
INTEGERS = re.compile("bitwise|shift|gcd|lcm|plus_one")
LEFT_OUT = {"bernoulli", "uniform", "sampling", "indexed_fused_update_cache"}
UNCHECKED = {"moreh_adam", "moreh_dot_backward"}
WRITES = {
    "copy": 1,
    "assign": 1,
    "plus_one": 0,
    "fill_cache": 0,
    "update_cache": 0,
    "sharded_to_interleaved_partial": 1,
}


def arguments_for(op):
    for overload in overloads_of(op.function):
        required = {n: t.split(" | ")[-1] for n, t in overload.types.items() if n not in overload.defaults}
        if not required or not all(t in PLAIN or t.endswith(".Tensor") for t in required.values()):
            continue
        integers = INTEGERS.search(op.__name__)

        def value(kind, integers=integers):
            if kind in PLAIN:
                return PLAIN[kind]
            if integers:
                return row_major(torch.randint(1, 9, SHAPE, dtype=torch.int32), ttnn.int32)
            return row_major(torch.rand(SHAPE) * 0.8 + 0.1)

        named = {name: value(kind) for name, kind in required.items()}
        args = [named[name] for name in overload.positional if name in named]
        yield args, {name: x for name, x in named.items() if name not in overload.positional}, named


def by_ttnns_conventions(op, args, kwargs):
    args, kwargs = op.preprocess_golden_function_inputs(tuple(args), dict(kwargs))
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs)
    )
    if op.__name__.endswith("_bw"):
        args, kwargs = ttnn.decorators.prepare_backward_golden_inputs((args, kwargs))
    return op.golden_function(*args, **kwargs)


def as_device(values):
    values = values.detach()
    if values.dtype in (torch.int16, torch.int32, torch.int64):
        return row_major(values.int(), ttnn.int32)
    return row_major(values.float())


def off(values):
    return (values.detach().nan_to_num(0, 0, 0) + 3) * 2 if values.dtype != torch.bool else ~values


def kernel_giving(op, results, args):
    name = op.__name__.rpartition(".")[2]
    place = WRITES.get(name, 0 if name.endswith(("_", "_in_place")) else None)
    if place is not None and place < len(args):
        return lambda *_, **__: overwrite(args[place], results.detach().float())
    return lambda *_, **__: tree_map_only(torch.Tensor, as_device, results)


def calls_of(op):
    for args, kwargs, named in arguments_for(op):
        try:
            results = by_ttnns_conventions(op, args, kwargs)
        except Exception:  # these arguments make no sense for this op
            continue
        if results is not None and not getattr(results, "dtype", torch.float32).is_complex:
            yield args, kwargs, named


@pytest.mark.filterwarnings("ignore")
def test_no_healthy_op_alarms_and_no_wrong_one_passes(kernel):
    surveyed, alarms, misses, unchecked = set(), set(), set(), set()
    for op in ttnn.query_registered_operations(include_experimental=True):
        name = op.__name__.rpartition(".")[2]
        if op.golden_function is None or name in LEFT_OUT:
            continue
        with compmode.comparison_mode(levels="local") as healthy:
            for args, kwargs, named in list(calls_of(op)):
                surveyed.add(op.__name__)
                for positional, keywords in ((args, kwargs), ((), named)):
                    kernel(op, kernel_giving(op, by_ttnns_conventions(op, args, kwargs), args))
                    op(*positional, **keywords)
        alarms |= {name} if healthy.mismatches else set()
        unchecked |= {name} if healthy.unchecked else set()
        for args, kwargs, _ in (
            list(calls_of(op))[-1:] if healthy.ok and len(surveyed) % WRONG_EVERY == 0 else ()
        ):
            wrong = tree_map_only(torch.Tensor, off, by_ttnns_conventions(op, args, kwargs))
            kernel(op, kernel_giving(op, wrong, args))
            misses |= set() if checked(op, *args, **kwargs).culprits else {name}
    assert (alarms, misses, unchecked) == (set(), set(), UNCHECKED)
    assert len(surveyed) == 374
