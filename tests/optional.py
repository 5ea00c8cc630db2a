"""Libraries that the base install lacks."""

import importlib
import os

import pytest


def needs(name):
    """The module. Without it the test is skipped, except in CI, where it fails."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
