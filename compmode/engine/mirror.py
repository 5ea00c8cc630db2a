"""The host's copy of one device storage, with the global golden beside it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compmode import formats, tensors
from compmode.adapters.torch_tensors import span
from compmode.engine.values import Region


class Mirror:
    """Covers only the stretch of the storage that views have touched, and grows as more are seen."""

    def __init__(self, dtype: torch.dtype, region: Region) -> None:
        self.dtype = dtype
        self._start = region.offset
        self._seen = torch.empty(span(region.shape, region.strides), dtype=dtype)
        self._golden: torch.Tensor | None = None  # None while it equals `_seen`
        self._known: torch.Tensor | None = None  # None once all of `_seen` is filled in
        if not self.is_covered_by(region):
            self._known = torch.zeros(self._seen.shape, dtype=torch.bool)

    def _view(self, flat: torch.Tensor, region: Region) -> torch.Tensor:
        return flat.as_strided(region.shape, region.strides, region.offset - self._start)

    def is_covered_by(self, region: Region) -> bool:
        if region.offset != self._start or span(region.shape, region.strides) != self._seen.numel():
            return False
        return tensors.is_dense(self._view(self._seen, region))

    def seen(self, region: Region) -> torch.Tensor:
        return self._view(self._seen, region)

    def golden(self, region: Region) -> torch.Tensor | None:
        return None if self._golden is None else self._view(self._golden, region)

    def changes(self, region: Region, now: torch.Tensor) -> torch.Tensor | None:
        """Where `now` differs from what was last seen, if anywhere. Parts never seen before are taken in."""
        self._grow_to(region)
        if self._known is not None:
            unknown = ~self._view(self._known, region)
            if bool(unknown.any()):
                self.reseed(region, now, unknown)
        seen = self.seen(region)
        if tensors.same_bits(seen, now):
            return None
        differs = tensors.bits(seen) != tensors.bits(now)
        return differs.any(-1) if now.is_complex() else differs

    def reseed(self, region: Region, now: torch.Tensor, where: torch.Tensor) -> None:
        golden = self.golden(region)
        if golden is not None:
            golden = torch.where(where, now.to(golden.dtype), golden)
        mask = where.unsqueeze(-1) if now.is_complex() else where
        merged = torch.empty_like(now)
        torch.where(mask, tensors.bits(now), tensors.bits(self.seen(region)), out=tensors.bits(merged))
        self.write(region, merged, golden)

    def write(self, region: Region, device: torch.Tensor, golden: torch.Tensor | None) -> None:
        self._grow_to(region)
        whole = self.is_covered_by(region)
        if whole and golden is None:
            self._golden = None
        elif self._golden is None and golden is not None:
            width = (
                torch.float64 if formats.of_dtype(self.dtype).bits >= formats.FLOAT32.bits else torch.float32
            )
            dtype = tensors.widened_dtype(self.dtype, width)
            self._golden = (
                torch.empty_like(self._seen, dtype=dtype) if whole else self._seen.to(dtype, copy=True)
            )
        if self._golden is not None:
            assign(self._view(self._golden, region), device if golden is None else golden)
        assign(self.seen(region), device)
        if whole:
            self._known = None
        elif self._known is not None:
            self._view(self._known, region).fill_(True)

    def _grow_to(self, region: Region) -> None:
        length = self._seen.numel()
        before = max(0, self._start - region.offset)
        after = max(0, region.offset + span(region.shape, region.strides) - self._start - length)
        if not before and not after:
            return
        after = max(after, length // 2) if after else 0  # a cache that grows a row at a time is copied rarely

        def grown(flat: torch.Tensor) -> torch.Tensor:
            larger = torch.zeros(before + length + after, dtype=flat.dtype)
            larger[before : before + length] = flat
            return larger

        self._known = grown(torch.ones(length, dtype=torch.bool) if self._known is None else self._known)
        self._golden = None if self._golden is None else grown(self._golden)
        self._seen = grown(self._seen)
        self._start -= before


def assign(view: torch.Tensor, values: torch.Tensor) -> None:
    if 0 in view.stride():  # a broadcast view has one place for many values
        first = tuple(slice(None) if stride else slice(1) for stride in view.stride())
        view, values = view[first], values[first]
    view.copy_(values)


def overlap(region: Region, others: Sequence[Region]) -> torch.Tensor:
    """Which elements of a view lie in any of some other views of its storage."""
    start = min(view.offset for view in (region, *others))
    stop = max(view.offset + span(view.shape, view.strides) for view in (region, *others))
    marks = torch.zeros(stop - start, dtype=torch.bool)
    for view in others:
        marks.as_strided(view.shape, view.strides, view.offset - start).fill_(True)
    return marks.as_strided(region.shape, region.strides, region.offset - start)
