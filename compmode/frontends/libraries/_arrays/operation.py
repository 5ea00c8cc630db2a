"""How a call of a library's op is described to the engine."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from compmode.adapters import registry
from compmode.adapters.registry import tensors_in
from compmode.capture.call import Call, Target
from compmode.checks.captured import Args, Context, Kwargs, Variant
from compmode.compat import dispatch
from compmode.core import formats, tree
from compmode.core.formats import Format
from compmode.frontends.libraries._arrays.conversion import Conversion
from compmode.frontends.libraries._arrays.library import Library
from compmode.frontends.libraries._arrays.traits import Golden
from compmode.frontends.operations import Operation
from compmode.judge.case import Arithmetic
from compmode.printing import first_line


def hidden(run: Callable[[], Any]) -> Any:
    """Whatever a library does inside its own op, tracing included, is part of that op."""
    __tracebackhide__ = True
    before, dispatch.thread.inside_op = dispatch.thread.inside_op, True
    try:
        return run()
    finally:
        dispatch.thread.inside_op = before


def holds_array(library: Library, result: Any) -> bool:
    return any(
        isinstance(leaf, library.array_type) for _, leaf in tree.leaves(result, registry.is_registered)
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class LibraryOperation(Operation):
    library: Library
    preset: Golden | None
    target: Target

    def describe(self, run: Callable[[], Any], args: Args, kwargs: Kwargs, has_self: bool = False) -> Call:
        run = functools.partial(hidden, run)
        golden = self.golden
        if golden is not None and golden is not self.preset:
            return super().describe(run, args, kwargs, has_self)
        writes = self._pick(self.written, args, kwargs)
        call = Call(
            self.name,
            args,
            kwargs,
            run,
            writes=writes,
            counts=lambda result: bool(writes) or holds_array(self.library, result),
        )
        if golden is None:
            return dataclasses.replace(call, no_golden="it has no golden: give it one with register_golden")
        try:
            conversion = hidden(lambda: Conversion(self.library, golden, self.parameters, args, kwargs))
            products = hidden(lambda: self.library.product_format(args, kwargs))
        except Exception as error:
            reason = f"its golden does not cover these arguments ({first_line(error)})"
            return dataclasses.replace(call, no_golden=reason)
        variants = [Variant(conversion.golden, pure=True)]
        if conversion.has_weak:  # a compiler may skip the rounding of a number on its way into the op
            variants.append(Variant(functools.partial(conversion.golden, rounds_weak=False), pure=True))
        return dataclasses.replace(
            call,
            variants=variants,
            argument_names=self.positional,
            backend=functools.partial(_arithmetic, conversion.dtype, products),
            check_dtypes=conversion.check_dtypes,
            on_cpu=functools.partial(self._on_cpu, conversion, call),
            target=lambda: self.target,
        )

    def _on_cpu(self, conversion: Conversion, call: Call) -> Any:
        like = next((x for x in tensors_in(call.args) if isinstance(x, self.library.array_type)), None)
        adapter = registry.adapter_for(like)
        if adapter is None:
            return call.run()  # it makes an array from nothing

        def download(path: tree.Path, leaf: Any) -> Any:
            reader = registry.adapter_for(leaf)
            return leaf if reader is None else registry.read(reader, leaf)

        with dispatch.on_host():
            args, kwargs = tree.replace((call.args, call.kwargs), registry.is_registered, download)
            result = conversion.golden(args, kwargs, Context(torch.float32, ()))
            if call.writes:
                adapter.write(like, conversion.final(result))
                return None if self.name.endswith("__setitem__") else like
            return tree.replace(
                result, registry.is_registered, lambda _, x: adapter.from_host(conversion.final(x), like)
            )


def _arithmetic(dtype: torch.dtype | None, products: Format | None, implied: Format) -> Arithmetic:
    """The operands are converted before the op computes, so a narrow one among them excuses nothing."""
    format = formats.of_dtype(dtype)
    if format is formats.EXACT or format.storage_only or implied is formats.EXACT:
        format = implied
    products = products if format is formats.FLOAT32 else None
    return Arithmetic(format, matmul=products, convolution=products)
