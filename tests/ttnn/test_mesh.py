"""Host tensors with a shard for each device of a mesh."""

import pytest
import torch

import compmode
from tests.ttnn.host import (
    assert_caught,
    assert_passes,
    assert_unchecked,
    checked,
    new_op,
    on_mesh,
    randn,
    shards,
    ttnn,
)


def placed(parts, shape, *dims):
    tensor = on_mesh(parts, shape)
    placements = [ttnn.PlacementReplicate() if dim is None else ttnn.PlacementShard(dim) for dim in dims]
    coordinates = list(tensor.tensor_topology().mesh_coords())
    tensor.update_tensor_topology(ttnn.TensorTopology(ttnn.MeshShape(*shape), placements, coordinates))
    return tensor


def test_real_ops_on_a_mesh():
    x = on_mesh([randn(32, 64), randn(32, 64)])
    with compmode.comparison_mode() as run:
        y = ttnn.to_layout(
            ttnn.to_dtype(ttnn.to_dtype(x, ttnn.bfloat8_b), ttnn.float32), ttnn.ROW_MAJOR_LAYOUT
        )
    assert_passes(run, 3)
    assert len(shards(y)) == 2


def test_partial_sums_are_right_on_each_device(kernel):
    kernel(ttnn.matmul, lambda a, b: on_mesh([x @ y for x, y in zip(shards(a), shards(b), strict=True)]))
    a, b = placed(randn(32, 64).chunk(2, 1), (1, 2), None, 1), placed(randn(64, 32).chunk(2), (1, 2), None, 0)
    assert_passes(checked(ttnn.matmul, a, b))


def test_a_fault_in_the_second_replica_is_placed_and_followed(kernel):
    kernel(ttnn.neg, lambda x: placed([-shards(x)[0], shards(x)[1]], (1, 2), None, None))
    x = placed([randn(32, 32)] * 2, (1, 2), None, None)
    run = checked(lambda: ttnn.to_dtype(ttnn.neg(x), ttnn.float32))
    assert [mismatch.level for mismatch in run.mismatches] == ["local", "global"]
    assert "worst at [1, " in str(run.culprits[0])


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["all_gather", "all_reduce", "reduce_scatter", "mesh_partition"])
def test_collectives(kernel, name, axis):
    parts = [randn(32, 64) for _ in range(4)]
    groups = {None: [[0, 1, 2, 3]], 0: [[0, 2], [1, 3]], 1: [[0, 1], [2, 3]]}[axis]
    right = []
    for device in range(4):
        group = next(group for group in groups if device in group)
        total, own = sum(parts[other] for other in group), group.index(device)
        results = {
            "all_gather": torch.cat([parts[other] for other in group], 1),
            "all_reduce": total,
            "reduce_scatter": total.chunk(len(group), 1)[own],
            "mesh_partition": parts[device].chunk(len(group), 1)[own],
        }
        right.append(results[name])
    op, kwargs = getattr(ttnn, name), {"cluster_axis": axis} | ({} if name == "all_reduce" else {"dim": 1})
    kernel(op, lambda *_, **__: on_mesh(right, (2, 2)))
    assert_passes(checked(op, on_mesh(parts, (2, 2)), **kwargs))
    right[3] = right[3].flip(1)
    assert_caught(checked(op, on_mesh(parts, (2, 2)), **kwargs))


def test_a_collective_with_several_outputs(kernel):
    parts = [randn(32, 32), randn(32, 32)]
    kernel(ttnn.all_broadcast, lambda _: [on_mesh([part] * 2) for part in parts])
    assert_passes(checked(ttnn.all_broadcast, on_mesh(parts)))
    assert_caught(checked(ttnn.all_broadcast, on_mesh([parts[0]] * 2)))


def test_another_op_between_devices_is_unchecked(kernel):
    kernel(ttnn.point_to_point, lambda x, *_: x)
    ends = ttnn.MeshCoordinate(0, 0), ttnn.MeshCoordinate(0, 1)
    assert_unchecked(checked(ttnn.point_to_point, on_mesh([randn(32, 32)] * 2), *ends), "between devices")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_spreading_over_a_mesh_and_gathering_from_it(kernel, order):
    x = randn(32, 64)
    halves = [x.chunk(2, 1)[place] for place in order]
    kernel(ttnn.from_torch, lambda *_, **__: placed(halves * 2, (2, 2), None, 1))
    kernel(ttnn.to_torch, lambda *_, **__: torch.cat(halves, 1).bfloat16())
    verdict = assert_passes if order == (0, 1) else assert_caught
    verdict(checked(ttnn.from_torch, x, ttnn.bfloat16, mesh_mapper=object()))
    verdict(checked(ttnn.to_torch, on_mesh(x.chunk(2, 1)), mesh_composer=object()))


def test_a_wrapped_op_gets_the_reassembled_tensor():
    x = randn(64, 64)
    quarters = placed([part for half in x.chunk(2, 1) for part in half.chunk(2)], (2, 2), 1, 0)
    compmode.check(lambda _: x.bfloat16(), torch.clone, quarters)
    with pytest.raises(compmode.UncheckedError, match="different values"):
        compmode.check(lambda _: x, torch.clone, placed([x, -x], (1, 2), None, None))


def test_a_tensor_on_one_device_is_shared_by_all():
    op = new_op(lambda x, scale: on_mesh([part * scale for part in shards(x)]), torch.mul)
    assert_passes(checked(op, on_mesh([randn(32, 32), randn(32, 32)]), randn(32)))
