"""Shapes and value ranges."""

from dataclasses import dataclass

import torch

FLOAT32 = (torch.float32,)
FLOAT16 = (torch.float16,)
HALVES = (torch.float16, torch.bfloat16)
FLOATS = FLOAT32 + HALVES
INT64 = (torch.int64,)

# Squares of these stay well inside float16.
MODERATE = ("normal", "outliers", "positive", "cancelling", "constant")
RANGES = (*MODERATE, "row scales", "tiny", "large")

RAGGED = ((1, 77), (5, 33), (37, 100), (70, 130))
LONG = ((1, 4099), (3, 1000), (6, 2048))
MATRICES = (*RAGGED, (64, 64), *LONG)


@dataclass(frozen=True)
class Draw:
    """The source of one trial's arguments."""

    generator: torch.Generator
    dtype: torch.dtype
    range: str

    def pick(self, *options):
        return options[int(self.integers(0, len(options)))]

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def permutation(self, n):
        return torch.randperm(n, generator=self.generator)

    def chance(self, probability, *shape):
        return self._uniform(*shape) < probability

    def normal(self, *shape, mean=0.0, std=1.0):
        return (mean + std * self._normal(*shape)).to(self.dtype)

    def matrix(self, shapes=MATRICES):
        return self.values(*self.pick(*shapes))

    def weights(self, *shape, fan_in):
        """Weights under which the range's character survives a dot product."""
        if self.range == "positive":
            return (self._uniform(*shape) / fan_in**0.5).to(self.dtype)
        if self.range == "cancelling":
            return self.normal(*shape, mean=fan_in**-0.5, std=0.01 * fan_in**-0.5)
        return self.normal(*shape, std=fan_in**-0.5)

    def values(self, *shape):
        """A tensor in this trial's range. Channels lie along the last axis."""
        x = self._normal(*shape)
        n = shape[-1]
        narrow = self.dtype == torch.float16
        match self.range:
            case "normal":
                pass
            case "outliers":
                x[..., self.permutation(n)[: 1 + n // 64]] *= 30
            case "positive":
                x = 0.05 + 2 * self._uniform(*shape)
            case "cancelling":
                half = 4 * x[..., : n // 2]
                pairs = torch.cat([half, -half, x.new_zeros(*shape[:-1], n % 2)], -1)
                x = pairs[..., self.permutation(n)] + 0.01 * self._normal(*shape)
            case "constant":
                x.fill_(self.pick(0.1, 1.0, -0.7, 3.3))
            case "row scales":
                decades = 2 if narrow else 4
                x *= 10 ** (decades * (2 * self._uniform(*shape[:-1], 1) - 1))
            case "tiny":
                x *= 2e-3 if narrow else 1e-12
            case "large":
                x *= 150 if narrow else 1e12
            case "offset":
                x += 500 if self.dtype == torch.float32 else 10
            case "ties":
                x = (2 * x).round() / 2
            case "non-finite":
                for special in (torch.nan, torch.inf, -torch.inf):
                    x[self.chance(0.02, *shape)] = special
            case _:
                raise ValueError(f"unknown range {self.range!r}")
        return x.to(self.dtype)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def _uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)
