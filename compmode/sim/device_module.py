"""`torch.sim`: what torch and its ecosystem expect of a device's module."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

from compmode.sim import rng
from compmode.sim.faults import planting

# torch.utils.checkpoint replays a device's random state only when this is set.
_initialized = True

manual_seed = manual_seed_all = rng.manual_seed
initial_seed = rng.initial_seed
compmode_without_faults = planting.suspended  # for the canaries that a run tries a new device with


def get_rng_state(device: object = None) -> torch.Tensor:
    return rng.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    rng.generator.set_state(new_state)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(device: object) -> AbstractContextManager[None]:
    """Select a device. There is only one."""
    return nullcontext()


def synchronize(device: object = None) -> None:
    """Every op has finished by the time it returns, so there is nothing to wait for."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
