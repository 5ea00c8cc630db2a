"""Gives two models the same gradients of their outputs, and collects theirs. No `.grad` is touched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compmode.compat import dispatch


def of_outputs(outputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Random, since ones would cancel in a softmax or a norm; and such that 16 bits hold them exactly."""
    generator, made = torch.Generator().manual_seed(0), {}
    with dispatch.on_host():
        for label, output in outputs.items():
            if isinstance(output, torch.Tensor) and output.requires_grad:
                values = torch.randn(output.shape, generator=generator) if output.dim() else torch.ones(())
                made[label] = values.bfloat16().half().to(output.dtype).to(output.device)
    return made


def leaves_under(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward from these outputs would fill."""
    found = [output for output in outputs if output.grad_fn is None]
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def backward(
    outputs: Sequence[torch.Tensor], given: Sequence[torch.Tensor], edges: Sequence[Any], keep_graph: bool
) -> Sequence[torch.Tensor | None]:
    if not outputs or not edges:
        return [None] * len(edges)
    return torch.autograd.grad(outputs, edges, given, retain_graph=keep_graph, allow_unused=True)
