"""The candidate's weights beside the reference's: which to round alike, and how a wrong pair's differ."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from compmode.capture.values import TORCH
from compmode.core import tensors
from compmode.modules.calls import distance

Named = Mapping[str, Tensor]
_HEAD = 8
_MOST_SAID = 3


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """That of most of its weights."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel() * weight.is_floating_point()
    return sizes.most_common(1)[0][0] if sizes.total() else None


def as_held_by(candidate: nn.Module) -> Callable[[Tensor], Tensor]:
    """Rounding a weight is no fault of the port, so the golden is given the rounded one."""
    held, usual = defaultdict(list), dtype_of(candidate)
    for each in (*candidate.parameters(), *candidate.buffers()):
        if each.is_floating_point():
            host = TORCH.to_host(each)
            held[host.shape].append(host)

    def rounded(theirs: Tensor) -> Tensor:
        host = TORCH.to_host(theirs)
        if not host.is_floating_point():
            return host
        for ours in held[host.shape]:
            dtype = min(ours.dtype, host.dtype, key=lambda dtype: dtype.itemsize)
            if all(
                torch.equal(ours.flatten()[:n].to(dtype), host.flatten()[:n].to(dtype)) for n in (_HEAD, None)
            ):
                return ours
        is_fused = isinstance(theirs, nn.Parameter) and usual is not None
        return host.to(usual) if is_fused else host

    return rounded


def differences(ours: Named, theirs: Named, all_theirs: Named) -> str:
    """Each has the weights that a pair's own code uses."""
    ours = {name: TORCH.to_host(x).double() for name, x in ours.items() if x.is_floating_point()}
    said, offsets = [], defaultdict(list)
    for name, wanted in ((name, x.detach().double()) for name, x in theirs.items() if x.is_floating_point()):
        where, offset, is_transposed = next(_places(wanted, ours), ("", 0, False))
        if not where:
            said.append(_instead(name, wanted, ours, all_theirs))
        elif is_transposed and wanted.shape[0] == wanted.shape[1]:  # in any other shape, that is a layout
            said.append(f"{where} holds the transpose of the reference's {name}")
        offsets[where].append((offset, name))
    for where, parts in offsets.items():
        if where and parts != sorted(parts) and len({offset for offset, _ in parts}) == len(parts):
            said.append(f"{where} holds, in this order, {' and '.join(name for _, name in sorted(parts))}")
    return f"its weights differ: {'; '.join(said[:_MOST_SAID])}" if said else ""


def _places(wanted: Tensor, ours: Named) -> Iterator[tuple[str, int, bool]]:
    """Where it lies whole in one of ours, which may fuse several along either axis."""
    for is_transposed in (False, True)[: 1 + (wanted.dim() == 2)]:
        part = torch.atleast_1d(wanted.T if is_transposed else wanted)
        for name, whole in ours.items():
            if whole.numel() == part.numel() and torch.equal(whole.flatten(), part.flatten()):
                yield name, 0, is_transposed
            for dim in range(min(2, part.dim())) if whole.dim() == part.dim() and part.numel() else ():
                heads = whole.movedim(dim, 0).reshape(whole.shape[dim], -1)[:, 0]
                for start in (heads == part.flatten()[0]).nonzero().flatten().tolist():
                    if torch.equal(
                        whole.movedim(dim, 0)[start : start + part.shape[dim]], part.movedim(dim, 0)
                    ):
                        yield name, start, is_transposed


def _instead(name: str, wanted: Tensor, ours: Named, all_theirs: Named) -> str:
    alike = {where: x for where, x in ours.items() if x.shape == wanted.shape}
    if not alike:
        return f"none holds the reference's {name} in one piece"
    where = min(alike, key=lambda where: distance(alike[where], wanted))
    held = alike[where]
    if torch.equal(held.flatten().sort().values, wanted.flatten().sort().values):
        return f"{where} has the values of the reference's {name} in another order"
    for other, x in all_theirs.items():
        if x.shape == held.shape and tensors.same_bits(x.detach().double(), held):
            return f"{where} is the reference's {other}, not its {name}"
    return f"{where} is {distance(held, wanted):.2g} off the reference's {name}, relatively"
