"""`torch.autocast("sim")`, with the op policy that GPUs use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from compmode.sim import memory
from compmode.sim.ops import Op, map_tensors, tensors_in

_KEY: Any = "AutocastPrivateUse1"
_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))

_NARROW = """
    _convolution addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linalg_vecdot
    linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity cross_entropy_loss dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss
    kl_div l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d pdist poisson_nll_loss pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss
    softplus tan triplet_margin_loss
"""
_FLOAT32_UNLESS_ASKED = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    norm.Scalar norm.ScalarOpt_dim prod prod.dim_int softmax.int sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"

Policy = Callable[[list[Any]], "torch.dtype | None"]


def register(aten: torch.library.Library, everything: torch.library.Library) -> None:
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, Policy] = {
        _NARROW: lambda values: torch.get_autocast_dtype(memory.NAME),
        _FLOAT32: lambda values: torch.float32,
        _FLOAT32_UNLESS_ASKED: _float32_unless_asked,
        _WIDEST: _widest,
    }
    for names, policy in policies.items():
        for name in names.split():
            family, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, family), overload or "default")
            aten.impl(name, partial(_cast_and_call, op, policy), _KEY)


def _eligible(tensor: Tensor) -> bool:
    return memory.on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


def _float32_unless_asked(values: list[Any]) -> torch.dtype | None:
    return None if any(isinstance(value, torch.dtype) for value in values) else torch.float32


def _widest(values: list[Any]) -> torch.dtype | None:
    dtypes = [tensor.dtype for tensor in tensors_in(values) if _eligible(tensor)]
    return reduce(torch.promote_types, dtypes) if dtypes else None


def _cast_and_call(op: Op, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
        dtype = policy([*args, *kwargs.values()])

        def cast(tensor: Tensor) -> Tensor:
            # In inference mode even a cast that does nothing would reach a dispatch mode.
            return tensor.to(dtype) if dtype and tensor.dtype != dtype and _eligible(tensor) else tensor

        return op(*map_tensors(cast, args), **{name: map_tensors(cast, v) for name, v in kwargs.items()})
