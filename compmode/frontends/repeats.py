"""Notices a random op that makes the same draw again, though nobody reseeded it."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

from compmode import tensors
from compmode.rules.rule import Violation

_MOST_KEPT = 256


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.blake2b(
        tensors.bits(tensor.clone(memory_format=torch.contiguous_format)).numpy().tobytes()
    ).digest()


def generator_state(device: torch.device, generator: Any) -> bytes | None:
    """None if the backend does not show it."""
    try:
        if generator is not None:
            return _digest(generator.get_state())
        return _digest(
            torch.get_rng_state()
            if device.type == "cpu"
            else torch.get_device_module(device).get_rng_state(device)
        )
    except (AttributeError, RuntimeError, TypeError):
        return None


class Draws:
    def __init__(self) -> None:
        self._last: OrderedDict[Hashable, tuple[bytes, bytes, bytes | None]] = OrderedDict()

    def check(
        self, key: Hashable, drawn: torch.Tensor, before: bytes, after: bytes | None, output: int
    ) -> None:
        digest, last = _digest(drawn), self._last.pop(key, None)
        self._last[key] = digest, before, after
        if len(self._last) > _MOST_KEPT:
            self._last.popitem(last=False)
        if last is not None and last[0] == digest:
            reseeded = before == last[1] and before != last[2]
            if not reseeded:
                raise Violation(
                    output, "it is the same draw as the call before, and the generator was not reseeded"
                )
