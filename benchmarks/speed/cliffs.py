"""Lists the ops whose check, local and global, costs over ten times the op in the golden's dtype."""

import collections
import copy
import functools
import time

import torch
from loguru import logger
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import compmode
from benchmarks.speed.architectures import ARCHITECTURES
from benchmarks.speed.measures import seconds
from benchmarks.speed.models import training_step
from compmode.compat import dispatch

_CLIFF = 10
# Below both, a call's cost is Python's fixed one, which the chained add measures.
_SMALL_GOLDEN, _SMALL_CHECK = 0.2e-3, 3e-3
_WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}


class Stopwatch(TorchDispatchMode):
    """Lies over a run's mode. Times each op under it, and alone in its own dtype and in the golden's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        dtypes = [x.dtype for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if op.is_view or not dtypes:
            return op(*args, **kwargs)
        name, dtype = str(op), next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[0])
        with dispatch.on_host(), torch.random.fork_rng([]):
            plain = _alone(op, (args, kwargs), {})
            wider = dict.fromkeys(_WIDER, _WIDER.get(dtype, torch.float64))
            try:
                golden = _alone(op, (args, kwargs), wider)
            except RuntimeError:
                name, golden = f"{name} (no wide kernel: against its own)", plain
        start = time.process_time()
        result = op(*args, **kwargs)
        self.calls.append((name, dtype, time.process_time() - start - plain, golden))
        return result


def _alone(op, arguments, dtypes):
    def cast(x):
        if isinstance(x, torch.Tensor):
            return x.to(dtypes.get(x.dtype, x.dtype), copy=True)  # an LSTM's backward writes its workspace
        return dtypes.get(x, x) if isinstance(x, torch.dtype) else x

    args, kwargs = tree_map(cast, arguments)
    return seconds(lambda: op(*args, **kwargs))


def _steps(model, inputs, loss_of):
    for dtype in _WIDER:
        given = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        given = {name: x for name, x in given.items() if name != "labels" or "input_values" not in given}
        yield torch.no_grad()(functools.partial(copy.deepcopy(model).to(dtype).eval(), **given))
    yield training_step(model, lambda model: loss_of(model(**inputs)))


def cliffs():
    logger.disable("compmode")
    groups, small = collections.defaultdict(list), []
    for name, build in ARCHITECTURES.items():
        torch.manual_seed(0)
        for step in _steps(*build()):
            step()
            with compmode.comparison_mode(devices="cpu") as run, Stopwatch() as watch:
                step()
            if not run.ok:
                yield f"{name}, which has to pass", " ".join(run.summary().split())[:300], "", False
            for op, dtype, check, golden in watch.calls:
                is_small = golden < _SMALL_GOLDEN and check < _SMALL_CHECK
                (small if is_small else groups[op, dtype]).append((check, golden, name))
    steep = {key: calls for key, calls in groups.items() if _total(calls) > _CLIFF * _total(calls, 1)}
    counted = [call for calls in groups.values() for call in calls]
    yield (
        f"{len(ARCHITECTURES)} architectures, forward in float32 and bfloat16, and training",
        f"{len(steep)} of {len(groups)} ops add over {_CLIFF} goldens; all add "
        f"{_total(counted) / _total(counted, 1):.1f}, or {_total(counted):.0f} s. Left out: views, and "
        f"{len(small):,} calls ({_total(small):.0f} s) with a golden under {_SMALL_GOLDEN * 1e3:g} ms "
        f"and a check under {_SMALL_CHECK * 1e3:g} ms",
        "none",
        not steep,
    )
    for (op, dtype), calls in sorted(steep.items(), key=lambda item: -_total(item[1])):
        measured = (
            f"adds {_total(calls) / _total(calls, 1):.0f} goldens: {_total(calls):.2f} s "
            f"in {len(calls)} calls, the dearest in {max(calls)[2]}"
        )
        yield f"{op}, {str(dtype).removeprefix('torch.')}", measured, "", None


def _total(calls, column=0):
    return sum(call[column] for call in calls)
