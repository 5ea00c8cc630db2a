"""Ops on a mesh. Each device runs the op on its own shards, so each is given its own golden.

One golden of the reassembled tensors would call partial sums wrong, and would miss a fault in any replica
but the first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import ttnn

from compmode.backends.ttnn.adapter import PerDevice, beside, leaves_in, mapped
from compmode.backends.ttnn.invocation import Invocation
from compmode.checks.captured import Args, Kwargs
from compmode.compat import dispatch
from compmode.core import tensors
from compmode.judge.case import NoVerdict

Placements = Sequence[tuple[int, int | None]]

# Whether each of these collectives leaves a device one part of its result, or else the whole of it.
COLLECTIVES = {
    **dict.fromkeys(("ttnn.all_gather", "ttnn.all_reduce", "ttnn.all_broadcast"), False),
    **dict.fromkeys(("ttnn.reduce_scatter", "ttnn.mesh_partition"), True),
}


def crosses_devices(invocation: Invocation) -> bool:
    return invocation.has_parameter("cluster_axis", "topology", "ring_id") and not (
        invocation.short_name.startswith("sparse_sdpa") and invocation.is_default("cluster_axis")
    )


def per_device(value: Any) -> Any:
    if isinstance(value, ttnn.Tensor) and value.is_allocated():
        devices = len(ttnn.get_device_tensors(value))
        return PerDevice(value, devices) if devices > 1 else value
    return value


def shape_of(tensor: Any) -> tuple[int, ...]:
    device = tensor.device()
    return tuple(map(int, tensor.host_buffer().shape() if device is None else device.shape))


def shard(described: Any, given: Any, device: int) -> Any:
    """One device's part of the golden's arguments. `described` has the same arguments, as the op got them."""
    return beside(lambda leaf, real: leaf[device] if isinstance(real, PerDevice) else leaf, given, described)


def stacked(results: Sequence[Any]) -> Any:
    """The devices' results as one."""
    each = zip(*map(leaves_in, results), strict=True)
    stacks = (torch.stack(leaves) if torch.is_tensor(leaves[0]) else leaves[0] for leaves in each)
    return mapped(lambda _: next(stacks), results[0])


def distributed(placements: Placements, devices: int, whole: torch.Tensor) -> torch.Tensor:
    """What each device gets of a tensor that an op spreads over the mesh."""
    parts = [whole]
    for size, dim in placements:
        parts = [x for part in parts for x in ([part] * size if dim is None else part.chunk(size, dim))]
    if len(parts) == 1:
        parts *= devices
    if len(parts) != devices or len({part.shape for part in parts}) > 1:
        raise NoVerdict("its output's topology does not say what each device should hold")
    return torch.stack(parts)


def composed(shards: torch.Tensor, mesh: Sequence[int], actual: torch.Tensor) -> torch.Tensor:
    """A mesh composer does not tell which dimensions it joins, so this tries those that give its shape."""
    rank = shards.dim() - 1
    candidates: list[torch.Tensor] = []
    for dims in itertools.product([None, *range(rank)], repeat=len(mesh)):
        times = [math.prod(n for n, dim in zip(mesh, dims, strict=True) if dim == d) for d in range(rank)]
        if [size * n for size, n in zip(shards.shape[1:], times, strict=True)] == list(actual.shape):
            whole = shards.unflatten(0, mesh)
            for dim in dims:
                whole = whole[0] if dim is None else torch.cat(whole.unbind(), dim - rank)
            candidates.append(whole)
    if not candidates:
        raise NoVerdict("its mesh composer does not join the shards along the axes of the mesh")
    with dispatch.unwatched():
        return min(
            candidates, key=lambda whole: tensors.norm((whole.double() - actual.double()).nan_to_num())
        )


def collective(
    invocation: Invocation, mesh: Sequence[int], golden: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """`golden` gets the list of one group's shards, and gives the group's result."""
    shards, *rest = args
    if math.prod(mesh) != len(shards):
        raise NoVerdict("its input does not cover the mesh")
    axis = invocation.get("cluster_axis")
    devices = torch.arange(len(shards)).reshape(*mesh)
    groups = devices.reshape(1, -1) if axis is None else devices.movedim(axis, -1).reshape(-1, mesh[axis])
    kwargs = {name: value for name, value in kwargs.items() if name != "cluster_axis"}
    results: dict[int, Any] = {}
    for group in groups.tolist():
        result = golden([shards[device] for device in group], *rest, **kwargs)
        scatters = COLLECTIVES[invocation.name]
        parts = result.chunk(len(group), invocation.get("dim")) if scatters else [result] * len(group)
        results.update(zip(group, parts, strict=True))
    return stacked([results[device] for device in sorted(results)])
