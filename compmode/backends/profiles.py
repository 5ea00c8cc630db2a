"""The profiles of PyTorch's own device types, and Tenstorrent's. Sources are under `aten/src/ATen/native`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from compmode.core.profiles import Profile, Trait

_PRODUCTS = "mm bmm addmm baddbmm addbmm _addmm_activation _grouped_mm"
_FLOAT8_PRODUCTS = "mm bmm addmm _scaled_*mm _scaled_*mm_v2"


def _is_fast(named: Mapping[str, Any]) -> bool:
    return bool(named.get("use_fast_accum", True))  # a kernel of the user's own need not promote either


def _promotes(named: Mapping[str, Any]) -> bool:
    return not _is_fast(named)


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
        Trait(
            "tf32",
            """_transformer_encoder_layer_fwd _native_multi_head_attention _addmm_activation _grouped_mm
            _euclidean_dist _cdist_forward *affine_grid_generator* _trilinear linalg_matrix_exp linalg_pinv
            _compute_linear_combination""",
            "each calls mm or bmm",
        ),
    ),
)
CPU = Profile("cpu", ("onednn",))
MPS = Profile("mps")
XPU = Profile("xpu", ("onednn", "xpu"))
XLA = Profile(
    "xla",
    traits=(
        Trait("own outputs", "nll_loss_forward nll_loss2d_forward", "seen on torch_xla 2.9", outputs=(1,)),
        Trait("own total weight", "nll_loss_backward nll_loss2d_backward", "seen on torch_xla 2.9"),
    ),
)
# It borrows the CPU's kernels, and stands in for a GPU.
SIM = Profile("sim", ("onednn", "cuda"))
TENSTORRENT = Profile(
    "tenstorrent",
    traits=(Trait("biased sums", f"{_PRODUCTS} *convolution*", "ttsim, src/tensix.cpp", terms=4),),
)
