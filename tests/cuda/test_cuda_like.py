"""Real models, run in the simulator's CUDA-like arithmetic and judged as CUDA is."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import compmode
from tests.optional import needs

ATTENTION = "_scaled_dot_product_fused_attention_overrideable"
DTYPES = ["float32", "float16", "bfloat16"]
# A workload -> the fault to plant, and in which op.
FAULTS = {
    "llama_sampling": ("scale", "cumsum"),
    "llama_additive_mask": ("scale", ATTENTION),
    "mixtral": ("scale", "_grouped_mm"),
    "unet_training": ("wrong_gradient", "upsample_bilinear2d_backward"),
    "unet_gradients": ("wrong_gradient", "upsample_bilinear2d_backward"),
    "transformer_encoder": ("scale", "_transformer_encoder_layer_fwd"),
}

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("name", FAULTS)]


@pytest.fixture
def sim():
    """Imported late, because collecting the tests for a real GPU must not load it."""
    from compmode import sim

    return sim


@pytest.fixture
def work(name, dtype):
    needs("transformers")
    from benchmarks.device.workloads import WORKLOADS

    return WORKLOADS[name]("sim", getattr(torch, dtype))


class Calls(TorchDispatchMode):
    """Keeps the first call of each op, to be run again."""

    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        counts_positions = name == "cumsum" and not args[0].is_floating_point()
        if name not in self.first and not counts_positions:
            self.first[name] = functools.partial(op, *tree_map_only(torch.Tensor, _kept, args), **kwargs)
        return op(*args, **kwargs)


def _kept(tensor):
    return tensor.detach().clone()


def test_the_traits_are_exercised(sim, work, name, dtype):
    with sim.profile("cuda"), Calls() as calls:
        work()

    def gap(op):
        plain = tree_leaves(calls.first[op]())[0].cpu().double()
        with sim.profile("cuda"):
            return (tree_leaves(calls.first[op]())[0].cpu() - plain).abs().max()

    if name == "llama_sampling":
        assert calls.first[ATTENTION].args[3].isneginf().all(-1).any()
        assert "multinomial" in calls.first
        assert gap("cumsum") > 0
    elif name == "llama_additive_mask":
        assert (gap(ATTENTION) > 0.05) == (dtype != "float16")
    elif name == "mixtral":
        assert not calls.first["histc"].args[0].is_floating_point()
        assert "_grouped_mm" in calls.first
    elif name == "unet_training":  # autocast upsamples in float32, so its atomics lose nothing
        assert calls.first["convolution"].args[0].dtype == getattr(torch, dtype)
        assert (gap("convolution") > 0) == (dtype == "float32")
    elif name == "unet_gradients":
        assert gap("convolution" if dtype == "float32" else "upsample_bilinear2d_backward") > 0
    else:
        assert gap("_transformer_encoder_layer_fwd") > 1e-5


def test_healthy_kernels_are_ok(sim, work, name):
    with (
        sim.profile("cuda"),
        compmode.comparison_mode(profile="cuda", require=f"aten.{FAULTS[name][1]}") as run,
    ):
        work()
    assert run.ok, run.summary()


def test_a_planted_fault_is_the_only_culprit(sim, work, name):
    fault, op = FAULTS[name]
    with (
        sim.profile("cuda"),
        sim.fault(fault, op) as planted,
        compmode.comparison_mode(profile="cuda") as run,
    ):
        work()
    assert planted.hits
    assert {culprit.op.split(".")[1] for culprit in run.culprits} == {op}, run.summary()
