"""One module for each library, with its `KERNELS`."""

import importlib.util
import os

from ..case import Kernel

NEEDS = {
    "liger": ("liger_kernel", "triton", "transformers"),
    "hugging_face": ("transformers",),
    "decompositions": (),
    "scientific": ("scipy",),
    "jax_nn": ("jax",),
}


def load(device: str) -> list[Kernel]:
    # Triton reads the variable as it is imported.
    os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
    os.environ["JAX_PLATFORMS"] = "cpu"
    kernels = []
    for name, needs in NEEDS.items():
        if missing := [need for need in needs if not importlib.util.find_spec(need)]:
            print(f"skipped {name}: {', '.join(missing)} is not installed")
        else:
            kernels += importlib.import_module(f"{__name__}.{name}").KERNELS
    return kernels
