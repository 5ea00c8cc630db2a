"""Libraries that the base install lacks."""

import importlib
import inspect
import os

import pytest
import torch

needs_isolated_recompiles = pytest.mark.skipif(
    "isolate_recompiles" not in inspect.signature(torch.compile).parameters,
    reason="this PyTorch keeps one cache and one recompile limit for all backends",
)


def needs(name):
    """The module. Without it the test is skipped, except in CI, where it fails."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
