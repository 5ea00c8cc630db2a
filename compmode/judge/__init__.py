"""Tensors in, verdict out. The judge does no I/O and keeps no state."""

import torch  # noqa: F401  (first, as the start-up hook loads these modules when torch arrives)
