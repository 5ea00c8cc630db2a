"""What one worker does: a model, or a part of `op_db`. Each gives rows of plain data."""

import contextlib
import functools
import importlib
import time
import warnings
from fnmatch import fnmatchcase

import torch
import transformers
from loguru import logger
from torch.utils._pytree import tree_leaves, tree_map_only

import compmode
from benchmarks.device.workloads import WORKLOADS
from benchmarks.op_db_findings import OTHER_PATH_UNDER_ANY_MODE, UNREPEATABLE
from compmode.core import tensors

FINDINGS = ("crashed", "changed", "mismatched", "unchecked")
_MOST_KEPT = 4


def row(kind, name, dtype, **found):
    blank = {"kind": kind, "name": name, "dtype": dtype, "checked": 0, "seconds": 0.0, "plain seconds": 0.0}
    return blank | {finding: [] for finding in FINDINGS} | found


def run(kind, device, dtype, *job):
    logger.disable("compmode")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    cuda_like = device == "sim"
    with importlib.import_module("compmode.sim").profile("cuda") if cuda_like else contextlib.nullcontext():
        return list({"model": _model, "op_db": _op_db}[kind](device, dtype, *job))


def _model(device, dtype, name):
    for golden_device in dict.fromkeys(("cpu", device)):
        found = row("model" if golden_device == "cpu" else f"model, goldens on {device}", name, dtype)
        error = _compare(lambda: WORKLOADS[name](device, getattr(torch, dtype)), device, found, golden_device)
        found["crashed"] += [f"with no checking: {error}"] if error else []
        yield found


def _op_db(device, dtype_name, globs, part, parts, most_samples):
    from torch.testing._internal.common_methods_invocations import op_db  # freezes the backends' flags

    dtype, like = getattr(torch, dtype_name), "cpu" if device == "sim" else device
    entries = [entry for entry in op_db if any(fnmatchcase(entry.full_name, glob) for glob in globs)]
    for entry in entries[part::parts]:
        if dtype not in entry.supported_dtypes(like):
            continue
        found, ran = row("op_db", entry.full_name, dtype_name), False
        backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes(like)
        try:
            samples = list(entry.sample_inputs(device, dtype, requires_grad=backward))
        except NotImplementedError:  # the device cannot hold them
            continue
        for sample in samples[:: -(-len(samples) // most_samples) or 1]:
            ran |= not _compare(functools.partial(_prepared, entry, sample), device, found)
        if ran:
            yield found


def _copied(tensor):
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    whole = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    copy = whole.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(tensor.requires_grad)


def _prepared(entry, sample):
    arguments = tree_map_only(torch.Tensor, _copied, (sample.input, sample.args, sample.kwargs))

    def work():
        result = entry(arguments[0], *arguments[1], **arguments[2])
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        inputs = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
        live = [output for output in outputs if output.requires_grad]
        if inputs and live:
            found = torch.autograd.grad(live, inputs, [torch.randn_like(x) for x in live], allow_unused=True)
            outputs += [gradient for gradient in found if gradient is not None]
        return outputs

    return work


def _seeded(prepare):
    torch.manual_seed(0)
    return prepare()


def _on_host(outputs, device):
    """With the random state that the work left."""
    states = [
        torch.get_rng_state(),
        *([] if device == "cpu" else [torch.get_device_module(device).get_rng_state()]),
    ]
    return [x.detach().to_dense().resolve_conj().resolve_neg().cpu().clone() for x in outputs] + states


def _compare(prepare, device, found, golden_device="cpu"):
    """Adds to `found`. Returns the error of work that does not run without compmode either."""
    try:
        work, start = _seeded(prepare), time.perf_counter()
        plain = _on_host(work(), device)
        found["plain seconds"] += time.perf_counter() - start
    except Exception as error:
        torch.ones(1, device=device).cpu()  # a device that it left broken ends this worker
        return repr(error)[:300]
    work, start = _seeded(prepare), time.perf_counter()
    try:
        profile = "cuda" if device == "sim" else None
        with compmode.comparison_mode(devices=device, profile=profile, golden_device=golden_device) as run:
            outputs = work()
    except Exception as error:
        found["crashed"].append(repr(error)[:300])
        return ""
    found["seconds"] += round(time.perf_counter() - start, 2)
    found["checked"] += run.checked
    may_differ = found["name"] in (*OTHER_PATH_UNDER_ANY_MODE, *UNREPEATABLE)
    if not (may_differ or all(map(tensors.same_bits, plain, _on_host(outputs, device)))):
        repeats = (_on_host(_seeded(prepare)(), device) for _ in range(4))
        if all(all(map(tensors.same_bits, plain, again)) for again in repeats):  # atomics never repeat
            found["changed"] = ["its results differ from a plain run's"]
    firsts = {mismatch.op: str(mismatch) for mismatch in reversed(run.culprits or run.mismatches)}
    found["mismatched"] += list(firsts.values())[: max(0, 2 * _MOST_KEPT - len(found["mismatched"]))]
    found["unchecked"] = sorted({*found["unchecked"], *(f"{u.op}: {u.reason}" for u in run.unchecked)})
    return ""
