"""Twins of the ops that are made of many steps: recurrent layers, losses and signal processing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compmode.onnx.model import Node
from compmode.onnx.twins.layers import Twin

_ACTIVATIONS: dict[bytes, Callable[[Tensor], Tensor]] = {
    b"sigmoid": torch.sigmoid,
    b"tanh": torch.tanh,
    b"relu": torch.relu,
}
_DEFAULTS = {"RNN": [b"tanh"], "GRU": [b"sigmoid", b"tanh"], "LSTM": [b"sigmoid", b"tanh", b"tanh"]}


def _recurrent(node: Node, x: Any, weights: Tensor, recurrences: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    biases, lengths, first_h, first_c, peepholes = (*rest, *[None] * 5)[:5]
    batch_first = node.attribute("layout", 0)
    if batch_first:
        x, first_h, first_c = (None if t is None else t.transpose(0, 1) for t in (x, first_h, first_c))
    zeros = x.new_zeros(x.shape[1], recurrences.shape[-1])
    results = []
    for way in range(len(weights)):
        bias, recurrent_bias = (
            (0.0, x.new_zeros(weights.shape[1])) if biases is None else biases[way].chunk(2)
        )
        inputs = x @ weights[way].T + bias
        h, c = (zeros if first is None else first[way] for first in (first_h, first_c))
        outputs, times = [zeros] * len(x), range(len(x))
        for time in reversed(times) if way or node.attribute("direction") == "reverse" else times:
            peep = None if peepholes is None else peepholes[way]
            new_h, new_c = _cell(node, way, inputs[time], h, c, recurrences[way], recurrent_bias, peep)
            live = torch.tensor(True) if lengths is None else (time < lengths).unsqueeze(1)
            h, c, outputs[time] = (
                new.where(live, old) for new, old in ((new_h, h), (new_c, c), (new_h, zeros))
            )
        results.append((torch.stack(outputs), h, c))
    y, h, c = (torch.stack(parts) for parts in zip(*results, strict=True))
    return (
        (y.permute(2, 1, 0, 3), h.transpose(0, 1), c.transpose(0, 1))
        if batch_first
        else (y.transpose(0, 1), h, c)
    )


def _cell(
    node: Node,
    way: int,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weight: Tensor,
    bias: Tensor,
    peepholes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    names, clip = node.attribute("activations", _DEFAULTS[node.op] * 2), node.attribute("clip")

    def activated(place: int, values: Tensor) -> Tensor:
        function = _ACTIVATIONS[names[way * len(_DEFAULTS[node.op]) + place].lower()]
        return function(values if clip is None or place == 2 else values.clamp(-clip, clip))

    recurrent = h @ weight.T + bias
    if node.op == "RNN":
        return activated(0, x + recurrent), c
    if node.op == "GRU":
        update, reset = (activated(0, gate) for gate in (x + recurrent).chunk(3, 1)[:2])
        if node.attribute("linear_before_reset", 0):
            past = reset * recurrent.chunk(3, 1)[2]
        else:
            past = (reset * h) @ weight.chunk(3)[2].T + bias.chunk(3)[2]
        return (1 - update) * activated(1, x.chunk(3, 1)[2] + past) + update * h, c
    into, out, forget, candidate = (x + recurrent).chunk(4, 1)
    peep_into, peep_out, peep_forget = (0.0, 0.0, 0.0) if peepholes is None else peepholes.chunk(3)
    c = activated(0, forget + peep_forget * c) * c + activated(0, into + peep_into * c) * activated(
        1, candidate
    )
    return activated(0, out + peep_out * c) * activated(2, c), c


def _likelihood_loss(node: Node, logs: Tensor, target: Tensor, weight: Tensor | None = None) -> Any:
    counted = target != node.attribute("ignore_index", -(2**31))
    classes = target.long() * counted
    weights = (logs.new_ones(()) if weight is None else weight[classes]) * counted
    losses = -logs.gather(1, classes.unsqueeze(1)).squeeze(1) * weights
    reduction = node.attribute("reduction", "mean")
    return losses if reduction == "none" else losses.sum() / (weights.sum() if reduction == "mean" else 1)


def _cross_entropy(node: Node, scores: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    logs = scores.log_softmax(1)
    return _likelihood_loss(node, logs, *rest), logs


def _spectrum(signal: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one. In complex numbers, a part that is zero errs at the scale of the other."""
    values = torch.view_as_complex(functional.pad(signal, (0, 2 - signal.shape[-1])).contiguous())
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(values, length)
    return torch.view_as_real(spectrum[..., : length // 2 + 1] if onesided else spectrum)


def _dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    dim, inverse = node.attribute("axis", 1) if axis is None else int(axis), node.attribute("inverse", 0)
    size = x.shape[dim] if length is None else int(length)
    return _spectrum(x.movedim(dim, -2), size, inverse, node.attribute("onesided", 0)).movedim(-2, dim)


def _stft(node: Node, x: Tensor, step: Tensor, window: Any = None, length: Any = None) -> Tensor:
    size = len(window) if length is None else int(length)
    frames = x.unfold(1, size, int(step)) * (1 if window is None else window)
    return _spectrum(frames.mT, size, False, node.attribute("onesided", 1))


def _window(constant: float, *cosines: float) -> Twin:
    def twin(node: Node, size: Tensor) -> Tensor:
        period = int(size) - (not node.attribute("periodic", 1))
        angles = torch.arange(int(size), dtype=torch.float64) * (2 * math.pi / period)
        return sum(
            (factor * (angles * n).cos() for n, factor in enumerate(cosines, 1)),
            torch.tensor(constant, dtype=torch.float64),
        )

    return twin


TWINS: dict[str, Twin] = {
    **dict.fromkeys(_DEFAULTS, _recurrent),
    "DFT": _dft,
    "STFT": _stft,
    "NegativeLogLikelihoodLoss": _likelihood_loss,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "HannWindow": _window(0.5, -0.5),
    "HammingWindow": _window(25 / 46, -21 / 46),
    "BlackmanWindow": _window(0.42, -0.5, 0.08),
}
