"""Runs PyTorch's own `op_db` samples on the CPU, plainly and in comparison mode.

An entry has a verdict if none of its op calls went unchecked. Exits 1 on a crash, on a changed result or a
mismatch that is not listed below, or if under 95% of the entries have a verdict.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from fnmatch import fnmatchcase

import torch
from loguru import logger
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import compmode
from benchmarks.op_db_findings import INACCURATE, OTHER_PATH_UNDER_ANY_MODE, UNREPEATABLE
from compmode.core import tensors

REQUIRED_SHARE = 0.95


def copied(tensor):
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    storage = tensor.untyped_storage().clone()
    copy = torch.empty(0, dtype=tensor.dtype).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.requires_grad_(tensor.requires_grad)


def call(entry, arguments):
    """The outputs, the gradients if there are any, and the random state that the call leaves."""
    torch.manual_seed(0)
    first, args, kwargs = arguments
    outputs = [leaf for leaf in tree_leaves(entry(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    inputs = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
    live = [output for output in outputs if output.requires_grad]
    if inputs and live:
        found = torch.autograd.grad(live, inputs, [torch.randn_like(x) for x in live], allow_unused=True)
        outputs += [gradient for gradient in found if gradient is not None]
    return [*outputs, torch.get_rng_state()]


def same(first, second):
    first, second = (x.detach().to_dense().resolve_conj().resolve_neg().clone() for x in (first, second))
    return tensors.same_bits(first, second)


def sweep_entry(entry, dtype, backward, found):
    name = entry.full_name
    differentiable = backward and entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    for sample in entry.sample_inputs("cpu", dtype, requires_grad=differentiable):
        arguments = (sample.input, sample.args, sample.kwargs)
        try:
            plain = call(entry, tree_map_only(torch.Tensor, copied, arguments))
        except Exception:
            continue  # it does not run without compmode either
        found["ran"][name] = ""
        arguments = tree_map_only(torch.Tensor, copied, arguments)
        try:
            with compmode.comparison_mode(devices="cpu") as run:
                compared = call(entry, arguments)
        except Exception as error:
            found["crashed"].setdefault(name, repr(error)[:300])
            continue
        if name not in UNREPEATABLE and not all(map(same, plain, compared)):
            found["changed"][name] = ""
        found["computed" if run.checked else "idle"][name] = ""
        for record in run.unchecked:
            found["unchecked"].setdefault(name, f"{record.op}: {record.reason}")
        for mismatch in run.mismatches[:1]:
            found["mismatched"].setdefault(
                name, f"{mismatch.op} ({mismatch.level}): {str(mismatch).splitlines()[-2].strip()}"
            )


def report(dtype, found):
    ran = found["ran"].keys()
    judged = ran - found["unchecked"].keys() - found["crashed"].keys()
    views = judged - found["computed"].keys()
    share = (len(judged) - len(views)) / (len(ran) - len(views))
    print(f"\n{dtype}: {len(ran)} entries ran, {len(views)} of them only view or allocate.")
    print(f"Of the other {len(ran) - len(views)}, {len(judged) - len(views)} have a verdict ({share:.1%}).")
    listed = {"changed": OTHER_PATH_UNDER_ANY_MODE, "mismatched": INACCURATE.get(dtype, {}), "crashed": ()}
    surprises = 0
    for kind in ("crashed", "changed", "mismatched", "unchecked"):
        for name, detail in found[kind].items():
            expected = kind == "unchecked" or name in listed[kind]
            surprises += not expected
            print(f"  {kind if expected else kind.upper()}: {name}  {detail}")
    return share >= REQUIRED_SHARE and not surprises


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.op_db", description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="entry names")
    parser.add_argument("--backward", action="store_true", help="check the gradients too")
    options = parser.parse_args(argv)
    passed = True
    for name in options.dtype:
        dtype, found = getattr(torch, name), defaultdict(dict)
        for entry in op_db:
            if dtype in entry.supported_dtypes("cpu") and any(
                fnmatchcase(entry.full_name, g) for g in options.only
            ):
                sweep_entry(entry, dtype, options.backward, found)
        passed &= report(name, found)
    return int(not passed)


if __name__ == "__main__":
    logger.disable("compmode")
    warnings.simplefilter("ignore")
    sys.exit(main())
