"""Passes an op's arguments to a golden whose parameters have other names, places or defaults."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import ttnn

from compmode.checks.captured import Args, Kwargs
from compmode.frontends.goldens import Golden
from compmode.frontends.libraries.ttnn.invocation import Invocation

_PACKAGE = str(Path(ttnn.__file__).parent)
# Arguments that say where and how an op runs, and leave its values alone.
_TUNING = re.compile(
    r"""config|grid|shard_|layout|tile$|tile_mode|dtype$|device$|device_id$|^mesh_(mapper|composer)$|semaphore
    |^(optional_|preallocated_|persistent_)|^(out|output|output_tensors?|total_norm|intermediate_tensor)$
    |_grad(_tensor)?$|^num_(links|buffers_per_channel|workers_per_link|out_blocks)$|^chunks_per_sync$|^topology$
    |^use_(multicore|low_perf|welford|noc1_only)|^(de|re)allocate_|^(inplace|blocking|strategy|pad_value)$
    |^(global_cb|prefetcher_pipes|recip_tensor|negative_mask|keep_l1_aligned|skip_padding_fill|k_chunk_size)$
    |^(padded_shape|padding_idx|embeddings_type|numeric_stable|is_causal_mask|causal_mask|vector_mode|mode)$
    |^(fast_and_approximate_mode|disable_compensated_sum|enable_secondary_dm|enable_bfloat_opt|seed)$
    |^(preserve_nan_values|cache_file_name|cache_dump_mode)$""",
    re.VERBOSE,
)


def is_ttnns_own(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_PACKAGE)


@functools.lru_cache(maxsize=2048)
def _parameters(golden: Golden) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(golden).parameters
    except (TypeError, ValueError):  # most C functions have none
        return {}


@functools.lru_cache(maxsize=2048)
def _names_in(*functions: Any) -> frozenset[str]:
    """The parameters and strings of these functions, and of TT-NN's functions that they pass arguments to."""
    names: set[str] = set()
    pending, seen = list(functions), set()
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        names.update(_parameters(function))
        if is_ttnns_own(function):
            code = function.__code__
            names.update(constant for constant in code.co_consts if isinstance(constant, str))
            reached = [cell.cell_contents for cell in function.__closure__ or ()]
            pending += filter(is_ttnns_own, (*reached, *map(function.__globals__.get, code.co_names)))
    return frozenset(names)


def forget_goldens() -> None:
    _names_in.cache_clear()
    _parameters.cache_clear()


class Fit:
    def __init__(self, invocation: Invocation, golden: Golden, preprocess: Any = None) -> None:
        self._positional = invocation.overload.positional
        self._parameters = parameters = _parameters(golden)
        self._places = [
            n for n, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        takes_more = any(p.kind is p.VAR_POSITIONAL for p in parameters.values()) or not parameters
        self._open_places = [*self._places, *[""] * (len(self._positional) * takes_more)]
        known = _names_in(golden, preprocess) if preprocess else _names_in(golden)
        unknown = [name for name in invocation.given if name not in known]
        self._needless = {name for name in unknown if _TUNING.search(name) or invocation.is_default(name)}
        self._defaults = {
            name: value
            for name, value in invocation.overload.defaults.items()
            if isinstance(value, float) and name in parameters and name not in invocation.given
        }
        # TT-NN's goldens swallow the keywords that they do not know, and then compute something else.
        keywords = self(invocation.args, invocation.kwargs)[1] if is_ttnns_own(golden) else {}
        self.ignored = [name for name in keywords if name not in known]

    def __call__(self, args: Args, kwargs: Kwargs) -> tuple[Args, dict[str, Any]]:
        args, kwargs = list(args), dict(kwargs)
        for name, theirs in list(zip(self._positional, self._open_places, strict=False))[len(args) :]:
            if name not in kwargs or theirs in kwargs.keys() - {name}:
                break
            if (name != theirs and name in self._parameters) or (not theirs and name in self._needless):
                break
            args.append(kwargs.pop(name))
        for place, name in list(enumerate(self._positional))[len(self._places) : len(args)]:
            if self._places and (name in self._parameters or name in self._needless):
                kwargs.update(zip(self._positional[place:], args[place:], strict=False))
                del args[place:]
                break
        defaults = {
            name: value for name, value in self._defaults.items() if name not in self._places[: len(args)]
        }
        return args, defaults | {name: value for name, value in kwargs.items() if name not in self._needless}
