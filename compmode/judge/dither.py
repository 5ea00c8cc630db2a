"""Random stand-ins for rounding, from private generators."""

from __future__ import annotations

import random

import torch

from compmode.core import formats, tensors
from compmode.core.formats import Format


class Dither:
    """Moves values as rounding to some format might. `gain` makes the steps that many times coarser."""

    def __init__(self, seed: int, gain: float) -> None:
        self.gain = gain
        self.roundings = 0
        self._seed = seed
        self._random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)

    def _gaps(self, values: torch.Tensor, format: Format) -> torch.Tensor:
        self.roundings += 1
        size = values.abs().unsqueeze(-1) if values.is_complex() else values
        return tensors.ulp(size, format) * (self.gain * tensors.library_ulps(format))

    def rounded(self, values: torch.Tensor, format: Format, times: float = 1.0) -> torch.Tensor:
        """Rounds on a randomly stretched grid. As in real rounding, equal values and zeros stay so."""
        wide = _workable(values)
        stretch = 2.0 ** -self._random.random()
        stretched = wide * stretch
        gaps = self._gaps(stretched, format).mul_(times)
        return _restored((tensors.as_real(stretched) / gaps).round_().mul_(gaps).div_(stretch), wide, values)

    def shaken(self, values: torch.Tensor, format: Format, times: float = 1.0) -> torch.Tensor:
        """Adds independent noise of up to half a step, `times` over, to every value but zero."""
        wide = _workable(values)
        real = tensors.as_real(wide)
        noise = torch.rand(real.shape, generator=self._generator, dtype=real.dtype).sub_(0.5)
        nonzero = (wide != 0).unsqueeze(-1) if wide.is_complex() else wide != 0
        return _restored(real + noise * self._gaps(wide, format) * nonzero * times, wide, values)

    def stored(self, values: torch.Tensor, format: Format) -> torch.Tensor:
        """An input converted to `format`. MX blocks follow the summed axis, which may be either."""
        if format.name.startswith("mx") and values.dim() > 1 and self._seed % 2:
            return self.rounded(values.mT, format).mT
        return self.rounded(values, format)

    def factor(self, format: Format) -> float:
        """1, off by as much as rounding a constant can put it."""
        return 1 + self._random.uniform(-0.5, 0.5) * format.eps * self.gain

    def scalar(self, value: float, format: Format) -> float:
        exact = bool(tensors.representable(torch.tensor(value, dtype=torch.float64), format))
        return value if exact else value * self.factor(format)

    def sign(self) -> float:
        return self._random.choice((-self.gain, self.gain))

    def signs(self, like: torch.Tensor) -> torch.Tensor:
        """Plus or minus `gain`: a known standard deviation shows in a single sample."""
        coins = torch.randint(2, like.shape, generator=self._generator, dtype=like.dtype)
        return coins.mul_(2 * self.gain).sub_(self.gain)


def _workable(values: torch.Tensor) -> torch.Tensor:
    return values if formats.of_dtype(values.dtype).bits >= 24 else tensors.widened(values, torch.float32)


def _restored(moved: torch.Tensor, wide: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In the dtype and layout of `like`, and unmoved wherever moving overflowed."""
    result = torch.empty_like(wide)
    torch.where(moved.isfinite(), moved, tensors.as_real(wide), out=tensors.as_real(result))
    return result.to(like.dtype)
