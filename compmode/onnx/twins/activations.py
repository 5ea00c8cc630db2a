"""Twins of the activations, in the steps by which the specification defines them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from compmode.onnx.twins.layers import Twin

_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323
_SOFTPLUS_IS_LINEAR = 40.0


def _softplus(x: Tensor) -> Tensor:
    return x.where(x > _SOFTPLUS_IS_LINEAR, (x.exp() + 1).log())


def _elu(x: Tensor, alpha: float, width: float = 1.0) -> Tensor:
    return x.where(x > 0, alpha * ((x / width).exp() - 1))


TWINS: dict[str, Twin] = {
    "Celu": lambda node, x: _elu(x, node.attribute("alpha", 1.0), node.attribute("alpha", 1.0)),
    "Elu": lambda node, x: _elu(x, node.attribute("alpha", 1.0)),
    "Selu": lambda node, x: (
        _elu(x, node.attribute("alpha", _SELU_ALPHA)) * node.attribute("gamma", _SELU_GAMMA)
    ),
    "Gelu": lambda node, x: functional.gelu(x, approximate=node.attribute("approximate", "none")),
    "HardSigmoid": lambda node, x: (x * node.attribute("alpha", 0.2) + node.attribute("beta", 0.5)).clamp(
        0, 1
    ),
    "HardSwish": lambda node, x: x * (x / 6 + 0.5).clamp(0, 1),
    "Mish": lambda node, x: x * _softplus(x).tanh(),
    "Softplus": lambda node, x: _softplus(x),
    "Softsign": lambda node, x: x / (x.abs() + 1),
    "Swish": lambda node, x: x * torch.sigmoid(x * node.attribute("alpha", 1.0)),
}
