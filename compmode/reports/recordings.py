"""Format 1 of a recording: what entered and left a run's modules. docs/layers.md describes the files."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from compmode.core import tensors
from compmode.reports.store.connection import ReportError

FORMAT = 1
SKETCH_SIZE = 16
_MARK = "compmode recording"
_MOST_BYTES, _MOST_EVENTS = 32 << 20, 5000  # in one file
_WEIGHTS_SHARE = 0.25  # of the budget; a large model's would leave no room for anything else

Event = dict[str, Any]


def sketch_of(values: Tensor) -> tuple[float, list[float]]:
    """The norm, and sums with fixed random signs. Two sketches are about as far apart as their tensors."""
    flat, norm = tensors.as_real(values).reshape(-1), 0.0
    sums, generator = torch.zeros(SKETCH_SIZE, dtype=torch.float64), torch.Generator().manual_seed(0)
    has_masks = tensors.holds_masks(values)
    for piece in flat.split(1 << 16):
        wide = piece.double().nan_to_num(0.0, 0.0, 0.0)
        wide = wide.masked_fill(wide < -tensors.MASK_LEVEL, 0.0) if has_masks else wide
        norm = math.hypot(norm, tensors.norm(wide))
        wide *= torch.randint(2, wide.shape, generator=generator) * 2 - 1
        sums += torch.nn.functional.pad(wide, (0, -len(wide) % SKETCH_SIZE)).view(-1, SKETCH_SIZE).sum(0)
    return norm, sums.tolist()


class Writer:
    def __init__(self, folder: Path, budget: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("*.safetensors"):  # of a report whose file was deleted
            stale.unlink()
        self.unsaved = 0
        self._folder, self._room, self._room_for_weights = folder, budget, budget * _WEIGHTS_SHARE
        self._saved: set[str] = set()
        self._tensors: dict[str, Tensor] = {}
        self._events: list[Event] = []
        self._files = 0

    def described(self, values: Tensor, is_weight: bool = False) -> dict[str, Any]:
        """Saves the values, if there is room and they are new."""
        values = values.clone(memory_format=torch.contiguous_format)
        dtype, shape = tensors.dtype_name(values.dtype), list(values.shape)
        digest = hashlib.sha256(f"{dtype}{shape}".encode())
        digest.update(values.reshape(-1).view(torch.uint8).numpy().data)
        name = digest.hexdigest()[:32]
        if name not in self._saved:
            room = min(self._room, self._room_for_weights) if is_weight else self._room
            if values.nbytes <= room and values.dtype is not torch.complex128:
                self._saved.add(name)
                self._tensors[name] = values
                self._room -= values.nbytes
                self._room_for_weights -= values.nbytes * is_weight
            else:
                self.unsaved += not is_weight
        norm, sketch = sketch_of(values)
        not_finite = (
            int((~values.to(torch.complex128 if values.is_complex() else torch.float64).isfinite()).sum())
            if tensors.is_inexact(values.dtype)
            else 0
        )
        return {
            "hash": name,
            "dtype": dtype,
            "shape": shape,
            "norm": norm,
            "sketch": sketch,
            "not_finite": not_finite,
        }

    def add(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) >= _MOST_EVENTS or sum(x.nbytes for x in self._tensors.values()) >= _MOST_BYTES:
            self.flush()

    def flush(self, is_last: bool = False) -> None:
        content = {"format": FORMAT, "events": self._events, "is_last": is_last}
        path = self._folder / f"{self._files:06}.safetensors"
        partial = path.with_suffix(".partial")
        safetensors.torch.save_file(self._tensors, partial, {_MARK: json.dumps(content)})
        partial.replace(path)
        self._tensors, self._events, self._files = {}, [], self._files + 1


def read(folder: Path) -> Iterator[tuple[list[Event], dict[str, Tensor], bool]]:
    """Of each file: its events, its tensors by their hashes, and whether the run ended with it."""
    for number, path in enumerate(sorted(folder.glob("*.safetensors"))):
        if path.stem != f"{number:06}":
            raise ReportError(f"the recording {folder} is not whole: {number:06}.safetensors is missing")
        try:
            with safetensors.safe_open(path, "pt") as file:
                content = json.loads(file.metadata()[_MARK])
                if content["format"] != FORMAT:
                    raise ReportError(f"{path} is in format {content['format']}: a later compmode wrote it")
                yield (
                    content["events"],
                    {name: file.get_tensor(name) for name in sorted(file.keys())},
                    content["is_last"],
                )
        except (OSError, safetensors.SafetensorError) as error:
            raise ReportError(f"{path} is truncated, or is no safetensors file ({error})") from None
        except (KeyError, TypeError, ValueError):
            raise ReportError(f"{path} is not a recording of compmode's") from None
