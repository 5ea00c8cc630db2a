"""CPU reference functions for the ops that kernel authors write.

They compute in the dtype they are given, leave their inputs unchanged, and raise ValueError on bad input.
Arguments follow torch.nn.functional wherever it has the function.
"""

# Imports inside this package stay relative: it is loaded under a second name when `golden` is shadowed.
from ._activation import geglu, gelu, log_softmax, reglu, relu, silu, softmax, swiglu
from ._attention import attention, rotary_embedding
from ._conv import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from ._linear import embedding, linear, matmul
from ._loss import cross_entropy
from ._norm import batch_norm, group_norm, layer_norm, rms_norm
from ._pool import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from ._quantize import dequantize, quantize

__all__ = [
    "adaptive_avg_pool2d",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dequantize",
    "embedding",
    "geglu",
    "gelu",
    "group_norm",
    "layer_norm",
    "linear",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "quantize",
    "reglu",
    "relu",
    "rms_norm",
    "rotary_embedding",
    "silu",
    "softmax",
    "swiglu",
]
