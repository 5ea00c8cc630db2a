"""Gets the suites of other libraries from their source packages, without changing the environment."""

import shutil
import subprocess
import sys
from typing import NamedTuple


class Library(NamedTuple):
    version: str
    tests: str
    needs: tuple[str, ...]
    left_out: tuple[str, ...]


LIBRARIES = {
    # The examples train whole models, far past the limit on a test's time.
    "gpytorch": Library("1.15.2", "test", ("linear_operator==0.6.1",), ("examples",)),
    # These need several GPUs or torchvision, whose install would replace torch.
    "opacus": Library(
        "1.6.0",
        "opacus/tests",
        ("opt_einsum==3.4.0",),
        (
            "multigpu_*",
            "grad_sample_hooks_test.py",
            "grad_sample_module_test.py",
            "*_fast_gradient_clipping_test.py",
            "gradient_accumulation_test.py",
            "module_validator_test.py",
            "privacy_engine_test.py",
        ),
    ),
}


def pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, "-q", "--no-deps", *arguments], check=True)


def prepare(name, sources):
    """The folder to run the suite in, its arguments to pytest, and the other folders that it imports from."""
    library = LIBRARIES[name]
    folder = sources / f"{name}-{library.version}"
    if not (folder / ".ready").exists():
        pip("download", "--no-binary", name, "--dest", sources, f"{name}=={library.version}")
        shutil.unpack_archive(f"{folder}.tar.gz", sources, filter="data")
        pip("install", "--upgrade", "--target", folder / ".needs", *library.needs)
        (folder / ".ready").touch()
    ignored = [f"--ignore-glob={library.tests}/{pattern}" for pattern in library.left_out]
    return folder, [library.tests, *ignored], [folder / ".needs"]
