"""Draws each seed's trials."""

import zlib
from collections.abc import Iterable, Iterator

import torch

from .families import KERNELS
from .inputs import Draw
from .kernel import Kernel, Trial
from .labels import fault_shows

DRAWS = 4


def candidates(seed: int, kernels: Iterable[Kernel] = KERNELS) -> Iterator[tuple[Trial, bool]]:
    """Every trial drawn, with whether it counts."""
    for kernel in kernels:
        for dtype in kernel.dtypes:
            # A stream for each kernel, so that adding or selecting kernels changes no other's inputs.
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {kernel.name} {dtype}".encode()))
            for _ in range(DRAWS):
                name = kernel.ranges[int(torch.randint(len(kernel.ranges), (), generator=generator))]
                trial = Trial(kernel, dtype, name, seed, kernel.make_args(Draw(generator, dtype, name)))
                counts = not kernel.faulty or fault_shows(trial)
                yield trial, counts
                if counts:
                    break


def trials(seed: int, kernels: Iterable[Kernel] = KERNELS) -> Iterator[Trial]:
    """One trial of each kernel in each of its dtypes, less the faults that showed in no draw."""
    return (trial for trial, counts in candidates(seed, kernels) if counts)
