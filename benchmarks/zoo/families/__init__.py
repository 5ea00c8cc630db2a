"""The kernels, one module for each family. Importing a family declares its kernels."""

from ..kernel import declared
from . import (  # noqa: F401
    activations,
    attention,
    backward,
    conv,
    elementwise,
    indexing,
    integers,
    linalg,
    losses,
    matmul,
    norms,
    optimizers,
    ordering,
    quantizers,
    reductions,
    rope,
    softmax,
)

KERNELS = tuple(declared)
