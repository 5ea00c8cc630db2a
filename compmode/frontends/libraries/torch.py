"""What a dispatch mode does not see of PyTorch itself."""

from __future__ import annotations

import contextlib

import torch


def watch(undo: contextlib.ExitStack) -> None:
    if torch.distributed.is_available():
        from compmode.frontends.collectives import python_groups

        python_groups.watch(undo)
