"""Each fault shows its symptom, in the calls that were chosen."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from compmode import sim
from compmode.errors import ConfigError

sdpa = F.scaled_dot_product_attention
NAN, INF = torch.nan, torch.inf


def t(values):
    return torch.tensor(values).to("sim")


def ones(*shape):
    return torch.ones(shape).to("sim")


def grid(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).to("sim")


def overwritten_input():
    x = ones(1, 2)
    return torch.cat([x @ ones(2, 1), x], 1)


def damaged_bystander():
    x, bystander = ones(1, 1), ones(2)
    return torch.cat([(x @ x)[0], bystander])


def tanh_gradient():
    x = t([0.0]).requires_grad_()
    return torch.autograd.grad(x.tanh(), x)[0]


# name: (what to run with the fault's defaults, the faulty result)
SYMPTOMS = {
    "argument_ignored": (lambda: F.layer_norm(t([0.03, -0.03]), [2]), [0.6882, -0.6882]),
    "bias_ignored": (lambda: F.linear(ones(1, 2), ones(1, 2), ones(1)), [[2]]),
    "biased_variance": (lambda: t([1.0, 3.0]).var(), 1),
    "fast_gelu": (lambda: F.gelu(t(-3.0)), -0.01807),
    "fill_skipped": (lambda: ones(2).normal_(), [1, 1]),
    "first_batch_only": (lambda: ones(2, 1, 1) @ ones(2, 1, 1), [[[1]], [[0]]]),
    "floor_truncated": (lambda: t([-3, 3]) // 2, [-1, 1]),
    "halves_away": (lambda: t([0.5, -2.5, 1.2]).round(), [1, -3, 1]),
    "impossible_class": (lambda: torch.multinomial(t([1.0, 0.0]), 1), [1]),
    "index_overflow": (lambda: F.embedding(t([255, 257]), grid(300, 1)), [[255], [1]]),
    "input_overwritten": (overwritten_input, [[2, -1, -1]]),
    "int_narrowed": (lambda: (t(2**24) + 1) % 2, 0),
    "layout_swapped": (lambda: F.conv1d(grid(1, 1, 2), t([[[1.0]], [[5.0]]])), [[[0, 0], [1, 5]]]),
    "mask_off_by_one": (lambda: sdpa(ones(3, 1), ones(3, 1), grid(3, 1), is_causal=True), [[0.5], [1], [1]]),
    "masked_row_nan": (lambda: sdpa(*[ones(2, 1)] * 3, t([[False], [True]])), [[NAN], [1]]),
    "nan": (lambda: ones(1, 1) @ ones(1, 2), [[NAN, 1]]),
    "nan_swallowed": (lambda: t([NAN, 3.0]).clamp(min=2), [2, 3]),
    "narrow_accumulator": (lambda: ones(1, 300) @ ones(300, 1) + ones(300).sum(), [[512]]),
    "norm_overflow": (lambda: F.layer_norm(t([[300.0, 0], [9, 0]]), [2]), [[0, 0], [1, -1]]),
    "offset": (lambda: ones(1, 1) @ ones(1, 1), [[1.1]]),
    "offset_ignored": (lambda: grid(4)[2:] * 2, [0, 2]),
    "one_sided_padding": (lambda: F.conv1d(ones(1, 3), ones(1, 1, 3), padding=1), [[3, 2, 1]]),
    "padding_read": (lambda: ones(1, 30).sum(1) + ones(30).softmax(0)[0], [32 + 1 / 32]),
    "race": (lambda: ones(1, 1) @ ones(1, 2), [[-1, -1]]),
    "same_draw": (lambda: torch.rand(2, device="sim") - torch.rand(2, device="sim"), [0, 0]),
    "scale": (lambda: ones(1, 1) @ ones(1, 1), [[0.918]]),
    "softmax_overflow": (lambda: t([100.0, 0.0]).softmax(0), [NAN, 0]),
    "stale_scalar": (lambda: t(1.0).clamp(min=2) + t(1.0).clamp(min=5), 4),
    "stray_write": (damaged_bystander, [1, -1, -1]),
    "strides_ignored": (lambda: grid(2, 2).t() @ ones(2, 1), [[1], [5]]),
    "tail_tile": (lambda: (ones(1, 1) @ ones(1, 34))[0, 31:], [1, 0, 0]),
    "term_dropped": (lambda: ones(1, 5) @ ones(5, 1), [[4]]),
    "tf32": (lambda: t([[1 + 2**-12]]) @ ones(1, 1) == 1, [[1]]),
    "unstable_ties": (lambda: t([1, 1, 0]).sort(stable=True).indices + t([7, 7]).argmax(), [3, 2, 1]),
    "write_dropped": (lambda: ones(2, 2)[:, 0].add_(1) + ones(2).add_(1), [3, 3]),
    "wrong_dtype": (lambda: t(1e5) + 1, INF),
    "wrong_gradient": (tanh_gradient, [0.918]),
    "wrong_shape": (lambda: ones(1, 1) @ ones(1, 2), [[1], [1]]),
}


@pytest.mark.parametrize("name", sim.FAULTS)
def test_symptom(name):
    run, expected = SYMPTOMS[name]
    expected = torch.tensor(expected, dtype=torch.float64)
    with sim.fault(name) as planted:
        faulty = run().cpu().double()
    torch.testing.assert_close(faulty, expected, rtol=1e-3, atol=0, equal_nan=True)
    assert planted.hits > 0
    healthy = run().cpu().double()
    assert healthy.shape != expected.shape or not torch.allclose(healthy, expected, 1e-3, equal_nan=True)


def test_the_manual_lists_every_fault():
    manual = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text()
    assert [name for name, text in sim.FAULTS.items() if f"| `{name}` | {text} |" not in manual] == []


@pytest.mark.parametrize("op", ["aten.cat.default", "aten.cat", "cat", "*.ca?.*", "*"])
def test_op_patterns_spare_transfers(op):
    with sim.fault("scale", op, factor=2) as planted:
        assert torch.cat([ones(1), ones(1)]).tolist() == [2, 2]
    assert planted.hits == 1


def test_transfers_can_be_chosen():
    x = ones(1)
    with sim.fault("scale", "_to_copy", factor=2, transfers=True):
        assert x.cpu().item() == 2


@pytest.mark.parametrize(("calls", "hit"), [(1, [1]), (range(2, 9), [2, 3]), ({0, 3}, [0, 3])])
def test_calls_count_the_calls_that_when_accepts(calls, hit):
    results = []
    with sim.fault("nan", "mul", calls=calls, when=lambda x, other: other == 2 and x.is_cpu) as planted:
        for _ in range(4):
            assert (ones(1) * 3).item() == 3
            results.append(ones(1) * 2)
    assert [i for i, y in enumerate(results) if y.isnan()] == hit
    assert planted.hits == len(hit)


def test_faults_nest_and_an_in_place_op_runs_once():
    x = ones(2)
    with sim.fault("scale", "add_", factor=2), sim.fault("offset", "add_", amount=1):
        assert x.add_(1) is x
    assert x.add_(1).tolist() == [6, 6]


def test_a_cache_write_can_be_dropped():
    cache = ones(3)
    with sim.fault("write_dropped", "index_copy_", always=True, calls=1):
        for position in range(3):
            cache.index_copy_(0, t([position]), t([5.0]))
    assert cache.tolist() == [5, 1, 5]


def test_output_picks_a_result():
    with sim.fault("offset", "max.dim", output=1, amount=1):
        value, index = t([4.0, 2.0]).max(0)
    assert (value.item(), index.item()) == (4, 1)


def test_stray_write_bypasses_the_version_counter():
    victim = ones(4)
    with sim.fault("stray_write", victim=victim[2:], count=1):
        ones(1, 1) @ ones(1, 1)
    assert (victim.tolist(), victim._version) == ([1, 1, -1, 1], 0)


def test_a_fault_that_alters_nothing_warns():
    with pytest.warns(RuntimeWarning, match="1 calls matched, 0 altered") as caught, sim.fault("tail_tile"):
        ones(32, 32) @ ones(32, 32)
    assert caught[0].filename == __file__


def test_only_the_outermost_op_is_hit():
    with pytest.warns(RuntimeWarning, match="never hit"), sim.fault("scale", "add*"):
        assert torch._foreach_add([ones(1)], 1)[0].item() == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tail_tiles", {}, "did you mean 'tail_tile'"),
        ("scale", {"facter": 2}, "did you mean 'factor'"),
        ("scale", {"factor": "2"}, "factor must be of type float"),
        ("scale", {"calls": -1}, "calls must be"),
        ("scale", {"calls": "3"}, "calls must be"),
        ("scale", {"when": 3}, "when must be"),
        ("scale", {"op": 3}, "op must be"),
        ("tail_tile", {"tile": 0}, "at least 1"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(ConfigError, match=message):
        sim.fault(name, **options)
