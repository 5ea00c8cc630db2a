import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.outside import labels
from benchmarks.outside.case import Case
from benchmarks.outside.libraries import decompositions
from benchmarks.outside.mutation import Mutant
from tests.optional import needs

SLICE = ["liger.layer_norm", "liger.kl_div", "transformers.mish", "torch.layer_norm", "scipy.fft*"]


def test_slice_of_other_peoples_kernels():
    for library in ("liger_kernel", "triton", "transformers", "scipy"):
        needs(library)
    # Triton's interpreter has to be chosen before Triton is imported.
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.outside", "--part=a", "-v", *(f"--only={glob}" for glob in SLICE)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("old", ["no such text", "text"])
def test_a_substitution_must_match_once(old):
    with pytest.raises(LookupError, match="not once"):
        _ = Mutant("stale", textwrap, "wrap", old, "").patch


@pytest.mark.parametrize(("dtype", "counts"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_mutant_counts_only_where_it_loses_accuracy(dtype, counts):
    [kernel] = (kernel for kernel in decompositions.KERNELS if kernel.name == "torch.layer_norm")
    [mutant] = (mutant for mutant in kernel.mutants if mutant.name == "no_upcast")
    twin = Case(kernel, dtype, 0, "cpu")
    assert labels.counts(replace(twin, mutant=mutant), twin) == counts
