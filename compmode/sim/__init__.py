"""A simulated accelerator: importing this module adds the torch device "sim".

Its storages point into host memory (`memory`), and its ops run the CPU's kernels or a few tiled ones
(`kernels`), or imitate real hardware's (`profiles`). Start at `dispatch`, which runs one op and lets `faults`
alter it. The engine knows nothing of this package, so what it finds here it would find on a real device.
"""

# First, so that a start-up hook on torch's import runs before any of this package is half loaded.
import torch  # noqa: F401

from compmode.sim.backend import install as _install
from compmode.sim.faults.planting import FAULTS, fault
from compmode.sim.formats import precision, quantize
from compmode.sim.profiles import profile

__all__ = ["FAULTS", "fault", "precision", "profile", "quantize"]

_install()
