"""Ops that may choose among equal values, or among writes to one place."""

from __future__ import annotations

from collections.abc import Callable

import torch

from compmode.ops.ambiguity import Named, Outputs, Resolved, Rule, equal, require


def _pointed_at(source: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    require((indices >= 0) & (indices < source.shape[dim]), 1, "an index is out of range")
    return source.gather(dim, indices.long())


def _ranked(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
    """topk and unstable sort: the values match, and the indices are distinct and point at them."""
    values, indices = actual
    source, dim = named["self"], named["dim"]
    if named.get("stable") or source.dim() == 0:
        return {}
    resolved = {}
    if indices is not None:
        picked = _pointed_at(source, dim, indices)
        require(indices.sort(dim).values.diff(dim=dim) != 0, 1, "an index is repeated")
        require(values is None or equal(values, picked), 1, "the indices do not point at the values")
        values, resolved = picked, {1: indices}
    if named.get("sorted") is False:
        same = equal(values.sort(dim).values, golden[0].sort(dim).values)
        require(same, 0, "these are not the right values, in any order")
        return {0: values, **resolved}
    require(actual[0] is not None or equal(values, golden[0]), 1, "the indices point at the wrong values")
    return resolved


def _one_of_equals(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
    """median, kthvalue, mode and the running extremes promise no particular one of equal values."""
    source = named["self"]
    if len(golden) < 2 or actual[1] is None or source.dim() == 0:
        return {}
    dim, indices = named["dim"], actual[1]
    kept = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
    right = equal(_pointed_at(source, dim, kept).reshape(indices.shape), golden[0])
    if "keepdim" not in named:  # a running extreme cannot come from further on
        right &= indices <= torch.ones_like(indices).cumsum(dim) - 1
    return {1: torch.where(right, indices, golden[1])}


def _pooled(rank: int) -> Rule:
    def resolve(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
        source, indices = named["self"], actual[1]
        if indices is None:
            return {}
        picked = _pointed_at(source.flatten(-rank), -1, indices.flatten(-rank)).reshape(indices.shape)
        right = equal(picked, golden[0])
        position = indices
        for axis in range(-1, -rank - 1, -1):
            right &= _in_window(position % source.shape[axis], named, axis, rank, source.shape[axis])
            position = position // source.shape[axis]
        return {1: torch.where(right, indices, golden[1])}

    return Rule(resolve=resolve)


def _in_window(coordinate: torch.Tensor, named: Named, axis: int, rank: int, length: int) -> torch.Tensor:
    count = coordinate.shape[axis]
    window = torch.arange(count).reshape(-1, *[1] * (-axis - 1))
    if "kernel_size" not in named:  # adaptive
        return (coordinate >= window * length // count) & (coordinate * count < (window + 1) * length)
    kernel, stride, padding, dilation = (
        (list(named[name] or named["kernel_size"]) * rank)[axis]
        for name in ("kernel_size", "stride", "padding", "dilation")
    )
    offset = coordinate - (window * stride - padding)
    inside: torch.Tensor = (offset >= 0) & (offset < kernel * dilation) & (offset % dilation == 0)
    return inside


Writes = Callable[[Named, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def _any_write_wins(writes: Writes) -> Rule:
    """`writes` gives the flat position that each source value goes to, and those values."""

    def resolve(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
        result = actual[0]
        if named.get("accumulate") or named.get("reduce") or "value" in named or result.dim() == 0:
            return {}
        if bool(equal(result, golden[0]).all()):
            return {}
        places, values = writes(named, torch.arange(result.numel()).reshape(result.shape))
        right = torch.zeros(result.numel(), dtype=torch.bool)
        right[places[equal(result.reshape(-1)[places], values)]] = True
        return {0: torch.where(right.reshape(result.shape), result.to(golden[0].dtype), golden[0])}

    return Rule(resolve=resolve)


def _scatter(named: Named, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    index = named["index"]
    return positions.gather(named["dim"], index), named["src"][tuple(slice(size) for size in index.shape)]


def _index_put(named: Named, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    places, values = torch.ops.aten.index(positions, named["indices"]), named["values"]
    return places, values.reshape(values.shape[max(0, values.dim() - places.dim()) :]).expand(places.shape)


def _index_copy(named: Named, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return positions.index_select(named["dim"], named["index"]), named["source"]


def _put(named: Named, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return positions.take(named["index"]).flatten(), named["source"].flatten()


def _unpool(rank: int) -> Writes:
    return lambda named, positions: (
        positions.flatten(-rank).gather(-1, named["indices"].flatten(-rank)),
        named["self"].flatten(-rank),
    )


RULES = {
    **dict.fromkeys(("topk", "sort"), Rule(resolve=_ranked)),
    **dict.fromkeys(
        ("kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"), Rule(resolve=_one_of_equals)
    ),
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d"), _pooled(2)),
    **dict.fromkeys(("max_pool3d_with_indices", "adaptive_max_pool3d"), _pooled(3)),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _any_write_wins(_index_put)),
    "scatter": _any_write_wins(_scatter),
    "index_copy": _any_write_wins(_index_copy),
    "put": _any_write_wins(_put),
    "max_unpool2d": _any_write_wins(_unpool(2)),
    "max_unpool3d": _any_write_wins(_unpool(3)),
}
