"""The shipped profiles. A source that is a bare path is under PyTorch's `aten/src/ATen/native`."""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from compmode.compat import program
from compmode.core import formats
from compmode.core.formats import Format
from compmode.core.profiles import Profile, Trait

_PRODUCTS = "mm bmm addmm baddbmm addbmm _addmm_activation _grouped_mm"
_FLOAT8_PRODUCTS = "mm bmm addmm _scaled_*mm _scaled_*mm_v2"
_MATMUL_INSIDE = Trait(
    "tf32",
    """_transformer_encoder_layer_fwd _native_multi_head_attention _addmm_activation _grouped_mm
    _euclidean_dist _cdist_forward *affine_grid_generator* _trilinear linalg_matrix_exp linalg_pinv
    _compute_linear_combination""",
    "each calls mm or bmm",
)
# A TPU multiplies float32 in one, three or six passes of bfloat16: see `torch_xla.backends`.
_TPU_OPERANDS = {
    "default": formats.BFLOAT16,
    "high": dataclasses.replace(formats.FLOAT32, name="three passes of bfloat16", bits=14),
    "highest": dataclasses.replace(formats.FLOAT32, name="six passes of bfloat16", bits=22),
}
# The variables of the libraries that may run each kind of product. A convolution may be lowered to a matmul.
_MI200_SWITCHES = {
    "matmul": ("ROCBLAS_INTERNAL_FP16_ALT_IMPL",),
    "convolution": ("ROCBLAS_INTERNAL_FP16_ALT_IMPL", "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"),
}


def hardware_of(device: str) -> str:
    """The name of a device type's profile. Some types stand for several kinds of hardware."""
    if device == "xla" and os.environ.get("PJRT_DEVICE", "").startswith("TPU"):  # torch_xla sets it if unset
        return "tpu"
    if device == "cuda" and torch.version.hip:
        chips = (torch.cuda.get_device_properties(n).gcnArchName for n in range(torch.cuda.device_count()))
        return "mi200" if any(chip.startswith("gfx90a") for chip in chips) else device
    return device


def _is_fast(named: Mapping[str, Any]) -> bool:
    return bool(named.get("use_fast_accum", True))  # a kernel of the user's own need not promote either


def _promotes(named: Mapping[str, Any]) -> bool:
    return not _is_fast(named)


def _on_mi200(product: str, format: Format) -> Format | None:
    """Its matrix units flush float16 subnormals, so by default a backward pass goes through bfloat16.

    A library's variable switches that on or off for both passes: see PyTorch's notes on numerical accuracy.
    """
    if format is not formats.FLOAT16:
        return None
    default = "1" if program.in_backward() else "0"
    is_on = any(os.environ.get(name, default) != "0" for name in _MI200_SWITCHES.get(product, ()))
    return formats.BFLOAT16 if is_on else None


def _on_xpu(product: str, format: Format) -> Format | None:
    """Its kernels read this one switch, and not the CPU's oneDNN ones: see `mkldnn/xpu/detail/Matmul.cpp`."""
    return formats.TF32 if format is formats.FLOAT32 and torch.backends.mkldnn.allow_tf32 else None


def _on_tpu(product: str, format: Format) -> Format | None:
    if format is not formats.FLOAT32:
        return None
    if "torch_xla" not in sys.modules:
        return _TPU_OPERANDS["default"]
    return _TPU_OPERANDS[importlib.import_module("torch_xla.backends").get_mat_mul_precision()]


CUDA = Profile(
    "cuda",
    ("cuda",),
    (
        Trait("accumulator", "cumsum cumprod logcumsumexp _logcumsumexp", "cuda/ScanUtils.cuh"),
        Trait("accumulator", "segment_reduce _segment_reduce_backward", "cuda/SegmentReduce.cu"),
        Trait(
            "atomics",
            """*upsample*_backward grid_sampler_*_backward *_pad[123]d_backward *_pool[23]d*_backward
            index_add index_reduce scatter scatter_add scatter_reduce put _embedding_bag_dense_backward""",
            "the callers of fastAtomicAdd and gpuAtomicAdd in cuda/",
        ),
        Trait("split sums", _PRODUCTS, "torch.backends.cuda.matmul.allow_*_reduced_precision_reduction"),
        Trait("truncated sums", _FLOAT8_PRODUCTS, "arXiv 2412.19437", terms=128, when=_promotes),
        Trait("truncated sums", _FLOAT8_PRODUCTS, "arXiv 2511.10909", when=_is_fast),
        Trait(
            "tanh gelu",
            "_addmm_activation _transformer_encoder_layer_fwd",
            "cuda/Blas.cpp, transformers/transformer.cpp",
        ),
        Trait("mask overflow", "*attention*", "transformers/cuda/mem_eff_attention/kernel_forward.h"),
        Trait("reciprocal", "div", "cuda/BinaryDivTruncKernel.cu"),
        _MATMUL_INSIDE,
    ),
)
MI200 = dataclasses.replace(CUDA, name="mi200", operands=_on_mi200)
CPU = Profile("cpu", ("onednn",))
MPS = Profile("mps")
XPU = Profile("xpu", traits=(_MATMUL_INSIDE,), operands=_on_xpu)
XLA = Profile(
    "xla",
    traits=(
        Trait("own outputs", "nll_loss_forward nll_loss2d_forward", "seen on torch_xla 2.9", outputs=(1,)),
        Trait("own total weight", "nll_loss_backward nll_loss2d_backward", "seen on torch_xla 2.9"),
    ),
)
TPU = Profile("tpu", traits=(*XLA.traits, _MATMUL_INSIDE), operands=_on_tpu)
# It borrows the CPU's kernels, and stands in for a GPU.
SIM = Profile("sim", ("onednn", "cuda"))
TENSTORRENT = Profile(
    "tenstorrent",
    traits=(Trait("biased sums", f"{_PRODUCTS} *convolution*", "ttsim, src/tensix.cpp", terms=4),),
)
# The execution providers of onnxruntime. Their traits name ONNX ops.
ONNXRUNTIME_CUDA = Profile(
    "onnxruntime_cuda",
    traits=(Trait("tf32", "*Attention* *MatMul* *Gemm* *Conv* Einsum", "its kernels that call UseTF32()"),),
    operands=lambda product, format: formats.TF32 if format is formats.FLOAT32 else None,
)
QNN = Profile("qnn", precision=formats.FLOAT16)  # its option enable_htp_fp16_precision is on by default
