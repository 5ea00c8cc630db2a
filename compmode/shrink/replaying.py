"""Runs a saved call again, under the judge."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compmode.capture.call import Source
from compmode.checks import aten_goldens
from compmode.checks.dtypes import moved_to
from compmode.compat import dispatch, processes, schemas
from compmode.compat.schemas import OpOverload
from compmode.config import sources
from compmode.core import tree
from compmode.errors import ConfigError
from compmode.frontends import aten_calls, decorators, repeats
from compmode.ops.info import op_info
from compmode.records import Mismatch
from compmode.repro import encoding, runtime
from compmode.repro.case import Argument, Case
from compmode.repro.writing import Reproducers
from compmode.session.session import Session

_PATIENCE = 10.0  # seconds for one call on the CPU


def _find(source: Source) -> Any:
    try:
        return runtime.find(*source)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"cannot import {source.name or 'the module'} from {source.module}: {error}"
        ) from None


class Replayer:
    def __init__(self, case: Case) -> None:
        target = case.target
        self._adapters = {a.source: _find(a.source) for a in case.arguments if a.source is not None}
        defined = None if target.source is None else _find(target.source)
        self._op: Any = schemas.named(target.name) if target.overload else defined
        self._golden = (
            None
            if target.overload
            else _find(target.golden)
            if target.golden
            else decorators.get_golden(self._op)
        )
        if not target.overload and self._golden is None:
            raise ConfigError(
                f"the golden of {target.name} cannot be imported: register it in the op's module"
            )
        declared = {"precision": target.precision, "compute": target.compute, "profile": target.profile}
        options = sources.resolve({name: value for name, value in declared.items() if value}).options
        # A call that is required gets its whole golden, and no checksums.
        self._options = dataclasses.replace(
            options, levels=("local",), report=None, repair=False, known=(), require=("*",)
        )
        # Some goldens cannot run in a forked child, and some systems cannot fork.
        self._isolates = self._runs_in_a_child(case)

    def is_valid(self, case: Case) -> bool:
        """Asks the CPU, since bad shapes or indices can take a device down, and a process too."""
        return self._runs_in_a_child(case) if self._isolates else self._runs_on_cpu(case)

    def _runs_in_a_child(self, case: Case) -> bool:
        task = functools.partial(self._runs_on_cpu, case)
        return processes.results([task], time.monotonic() + _PATIENCE) == [True]

    def _runs_on_cpu(self, case: Case) -> bool:
        args, kwargs = _filled(case, [argument.values.clone() for argument in case.arguments])
        try:
            with dispatch.on_host():
                if self._golden is not None:
                    decorators.described(self._op).caller_of(self._golden, False)(args, kwargs)
                elif not aten_goldens.why_no_golden(self._op, args, kwargs):
                    info = op_info(self._op)
                    on_cpu = info.cpu_kernel_serves or not info.is_written_out
                    args, kwargs = moved_to("cpu" if on_cpu else "meta", args, kwargs)
                    self._op(*args, **kwargs)
        except Exception:
            return False
        return True

    def failure(
        self, case: Case, reproducers: Reproducers | None = None, explains: bool = True
    ) -> Mismatch | None:
        """None if the call passes, cannot be judged or raises: none of those is the failure to keep."""
        session = Session(self._options, quiet=True, explains=explains)
        session.reporting.reproducers = reproducers
        with contextlib.suppress(Exception):
            args, kwargs = _filled(case, list(self._on_device(case)))
            session.execute(
                self._describe(lambda: getattr(self._op, "apply", self._op)(*args, **kwargs), args, kwargs)
            )
        return next(iter(session.run.culprits), None)

    def _describe(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if not isinstance(self._op, OpOverload):
            assert self._golden is not None
            return decorators.described(self._op).with_golden(self._golden).describe(run, args, kwargs)
        devices = [
            x.device for _, x in tree.leaves((args, kwargs), lambda _: False) if isinstance(x, torch.Tensor)
        ]
        device = kwargs.get("device") or next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        return aten_calls.describe(self._op, args, kwargs, run, device, repeats.Draws())

    def _on_device(self, case: Case) -> Iterator[Any]:
        storages: dict[str, torch.Tensor] = {}
        for name, argument in zip(encoding.storage_names(case.arguments), case.arguments, strict=True):
            values, foreign = argument.values, argument.device in ("numpy", "adapter")
            if name not in storages:
                storages[name] = encoding.storage_of(values).to(
                    "cpu" if foreign else argument.device, copy=True
                )
            yield self._wrapped(
                storages[name].as_strided(values.shape, values.stride(), values.storage_offset()), argument
            )

    def _wrapped(self, view: torch.Tensor, argument: Argument) -> Any:
        if argument.device == "adapter":
            assert argument.source is not None
            return self._adapters[argument.source]().from_host(view, None)
        return view.numpy() if argument.device == "numpy" else view


def _filled(case: Case, tensors: list[Any]) -> Any:
    return tree.filled((tuple(case.args), dict(case.kwargs)), tensors)
