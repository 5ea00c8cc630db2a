"""The simulator's emulations of device traits. Each is imprecise under its own profile, and else wrong."""

import torch
import torch.nn.functional as F

from compmode import sim

from .row import IMPRECISE, WRONG, watched


def uniform(*shape, dtype=torch.bfloat16):
    return torch.rand(shape).to(dtype).to("sim")


def scaled_mm(terms, fast):
    a, b = (uniform(16, terms, dtype=torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="sim")
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=fast)


def upsampling():
    x = uniform(1, 4, 4, 4).requires_grad_()
    return lambda: F.interpolate(x, scale_factor=6, mode="bilinear").backward(uniform(1, 4, 24, 24))


def fused_gelu():
    bias, a, b = (torch.randn(shape).to("sim") for shape in ((32,), (16, 8), (8, 32)))
    return lambda: torch._addmm_activation(bias, a, b, use_gelu=True)


# Words of the reason that it is listed for: its profile, and a function that prepares the work.
TRAITS = {
    "a running result in bfloat16": ("cuda", lambda: lambda: uniform(128, 32).cumsum(0)),
    "with atomics": ("cuda", upsampling),
    "split sum": ("cuda", lambda: lambda: (uniform(32, 8192) - 0.5) @ (uniform(8192, 32) - 0.5)),
    "14 bits": ("cuda", lambda: scaled_mm(1024, fast=False)),
    "tanh": ("cuda", fused_gelu),
    "away from zero": ("tenstorrent", lambda: lambda: uniform(32, 512) @ uniform(512, 32)),
}


def on_sim(prepare, arithmetic, profile):
    torch.manual_seed(0)
    work = prepare()
    with sim.profile(arithmetic):
        return watched(work, devices="sim", profile=profile)


def traits():
    for name, (profile, prepare) in TRAITS.items():
        yield name, IMPRECISE, on_sim, prepare, profile, profile
        yield f"{name}, on another device", WRONG, on_sim, prepare, profile, "mps"
    yield "14 bits of a long sum", WRONG, on_sim, lambda: scaled_mm(4096, fast=True), "cuda", "cuda"
