"""Lets the simulator, which most tests need, run on torch 2.9. That has no devices written in Python."""

import ctypes
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils import backend_registration


def supply():
    """For conda-forge's build, whose headers and libraries are the environment's."""
    if hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return
    folders = (f"-I{sys.prefix}/include", f"-I{sysconfig.get_path('include')}", f"-L{sys.prefix}/lib")
    with tempfile.TemporaryDirectory() as scratch:
        source, built = Path(__file__).with_suffix(".cpp"), f"{scratch}/backend.so"
        flags = ("-std=c++17", "-shared", "-fPIC", "-lc10", "-ltorch_cpu", "-ltorch_python")
        subprocess.run(["g++", source, "-o", built, *folders, *flags], check=True)
        library = ctypes.PyDLL(built)
    library.empty_tensor.argtypes, library.empty_tensor.restype = [ctypes.py_object], ctypes.py_object

    def set_up(name, backend_module):
        torch.utils.rename_privateuse1_backend(name)
        torch.utils.generate_methods_for_privateuse1_backend()
        torch._register_device_module(name, backend_module)
        library.register_device()

    backend_registration._setup_privateuseone_for_python_backend = set_up
    torch._C._acc = SimpleNamespace(create_empty_tensor=lambda shape, dtype: library.empty_tensor(dtype))
