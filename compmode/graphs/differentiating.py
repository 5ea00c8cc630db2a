"""Keeps a compiled graph's own autograd graph inside one node, so that its backward is one call too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compmode.checks.captured import Args
from compmode.compat import program
from compmode.verification.gradients import backward as backward_of
from compmode.verification.recording import apart_from_any_run


@dataclass
class Inside:
    run: Callable[[Args], Any]
    check: Callable[..., Any]  # given the outputs' gradients, the places that want one, and the backward
    rewritten: Sequence[int]  # the places of the arguments that the graph writes
    given: int  # the arguments from here on are held by the compiled graph, and nothing can stand for them
    results: Sequence[Any] = ()


class AsOneOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inside: Inside, *args: Any) -> Any:
        __tracebackhide__ = True
        with apart_from_any_run():
            leaves, fed = tracked(args[: inside.given], inside.rewritten)
        with torch.enable_grad():
            inside.results = inside.run([*fed, *args[inside.given :]]) or ()
        ctx.check, ctx.leaves = inside.check, [*leaves, *args[inside.given :]]
        ctx.outputs = differentiated(inside.results, fed, inside.rewritten)
        ctx.set_materialize_grads(False)
        detached = [x.detach() for x in ctx.outputs]
        constant = (x for x, own in zip(detached, ctx.outputs, strict=True) if not own.requires_grad)
        ctx.mark_non_differentiable(*constant)
        return tuple(detached)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        __tracebackhide__ = True
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        keep_graph = program.backward_keeps_graph()
        run = functools.partial(gradients, ctx.outputs, given, [ctx.leaves[p] for p in wanted], keep_graph)
        found = dict(zip(wanted, ctx.check(given, wanted, run), strict=True))
        return None, *(found.get(place) for place in range(len(ctx.leaves)))


class _Writable(torch.autograd.Function):
    """The same memory, as a tensor that is no leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def tracked(args: Args, rewritten: Sequence[int]) -> tuple[list[Any], list[Any]]:
    """Leaves that stand for the arguments, and what to feed a graph, which cannot write to a leaf."""
    leaves = [x.detach().requires_grad_() if getattr(x, "requires_grad", False) else x for x in args]
    fed = list(leaves)
    with torch.enable_grad():
        for place in rewritten:
            fed[place] = _Writable.apply(leaves[place])  # type: ignore[no-untyped-call]
    return leaves, fed


def differentiated(result: Any, fed: Args, rewritten: Sequence[int]) -> list[torch.Tensor]:
    return [*(x for x in result or () if isinstance(x, torch.Tensor)), *(fed[place] for place in rewritten)]


def gradients(
    outputs: Sequence[torch.Tensor],
    given: Sequence[torch.Tensor | None],
    leaves: Sequence[torch.Tensor],
    keep_graph: bool,
) -> Sequence[torch.Tensor | None]:
    used = {place: its for place, its in enumerate(given) if its is not None and outputs[place].requires_grad}
    return backward_of([outputs[place] for place in used], list(used.values()), leaves, keep_graph)


def zeros_for_none(found: Iterable[torch.Tensor | None], inputs: Args) -> list[torch.Tensor]:
    """A compiler may give either for an input that has no effect."""
    return [torch.zeros_like(x) if its is None else its for its, x in zip(found, inputs, strict=True)]
