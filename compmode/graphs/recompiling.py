"""Keeps Dynamo's recompile limit, past which it runs code eagerly, away from what compmode must see.

Where PyTorch has `isolate_recompiles`, our compiles also lie in cache regions of their own: they neither
count against the caller's limit, nor stop because the caller has reached it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode.frontends import guard

_NO_LIMIT = 1 << 20
# Dynamo numbers its own regions from zero.
_CHECKED_REGION, _CAPTURE_REGION = 1 << 30, (1 << 30) + 1


def _never_eager(context: Any, region: int) -> None:
    """`context` is what `torch.compile` enters at each call."""
    context.enter_exit_hooks.append(
        torch._dynamo.config._make_closure_patcher(
            recompile_limit=_NO_LIMIT,
            accumulated_recompile_limit=_NO_LIMIT,
            fail_on_recompile_limit_hit=True,  # a limit given to torch.compile itself overrides ours
            suppress_errors=False,
        )
    )
    if getattr(context, "_isolate_recompiles_id", None) == -1:
        context._isolate_recompiles_id = region


@functools.cache
def lift_limit_for_checked_backends() -> None:
    """For good, since a backend is not told of a call that it misses. Other backends are left as they are."""
    from torch._dynamo.eval_frame import OptimizeContext

    original = OptimizeContext.__init__

    @functools.wraps(original)
    def __init__(context: Any, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if guard.checks_its_graphs(context.callback):
            _never_eager(context, _CHECKED_REGION)

    OptimizeContext.__init__ = __init__  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def compiled_apart(model: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The model, compiled with static shapes, of which the caller's own compiles learn nothing."""
    from torch._dynamo import pgo

    context = torch._dynamo.optimize(backend, dynamic=False)
    if hasattr(context, "enter_exit_hooks"):  # not if Dynamo is switched off
        _never_eager(context, _CAPTURE_REGION)
    # From the shapes that it has seen, Dynamo decides which to make dynamic.
    shapes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    try:
        yield context(model)
    finally:
        pgo._CODE_STATE = shapes_seen
        _forget_captures()


def _forget_captures() -> None:
    """A cache can only be emptied whole, so one that also holds the caller's entries stays."""
    from torch._C._dynamo import eval_frame
    from torch._dynamo.convert_frame import input_codes

    for code in filter(None, [seen() for seen in input_codes.seen]):
        entries = eval_frame._debug_get_cache_entry_list(code)
        regions = {getattr(entry, "isolate_recompiles_id", None) for entry in entries}
        del entries  # they point into the cache
        if regions == {_CAPTURE_REGION}:
            eval_frame.reset_code(code)
