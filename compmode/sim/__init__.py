"""A simulated accelerator: importing this module adds the torch device "sim"."""

# First, so that a start-up hook on torch's import runs before any of this package is half loaded.
import torch  # noqa: F401

from compmode.sim.backend import install as _install
from compmode.sim.faults.planting import FAULTS, fault
from compmode.sim.formats import precision, quantize

__all__ = ["FAULTS", "fault", "precision", "quantize"]

_install()
