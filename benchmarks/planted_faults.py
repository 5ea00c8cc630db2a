"""Plants a fault in each op of every `op_db` entry and `torch.nn` layer, forward and backward.

The diagnosis is on, with its default budget. Each entry has a process of its own, so that a death is one row.
Exits 1 if a process dies or hangs, or if checking raises.
"""

import argparse
import contextlib
import multiprocessing
import sys
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from functools import partial

import torch
import torch._dynamo  # every run imports it, which the workers need not repeat
from loguru import logger
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import FunctionInput, module_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import compmode
from compmode.compat import dispatch
from compmode.sweeps.samples import run_sample

PATIENCE = 300  # seconds for one entry
FAILURES = ("died", "hung", "raised", "diagnosis raised")


class Faults(TorchDispatchMode):
    """Spoils the first call of each op, in a way that no hypothesis explains, so that all are tried."""

    def __init__(self):
        super().__init__()
        self.planted = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        output = next((leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)), None)
        if func not in self.planted and can_be_spoiled(func, output):
            self.planted.add(func)
            with dispatch.on_host():
                spoil(output.data)
        return result


def can_be_spoiled(func, output):
    """The program goes on with the repaired output, so it must be one that has a golden."""
    unchecked = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(func.tags)
    if output is None or func.is_view or "empty" in func.__name__ or "_unsafe_" in func.__name__:
        return False
    is_index = not (output.is_floating_point() or output.is_complex())
    is_plain = output.layout == torch.strided and not output.is_nested and not output._is_zerotensor()
    return is_plain and output.numel() > 0 and 0 not in output.stride() and not (unchecked and is_index)


def spoil(values):
    generator = torch.Generator().manual_seed(0)
    if values.is_floating_point() or values.is_complex():
        values.mul_(1.1 + torch.rand(values.shape, generator=generator)).add_(0.1)
    else:
        values.copy_(values == 0)


def op_programs(entry):
    supported = entry.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.complex64, torch.int64) if d in supported), None)
    if dtype is not None:
        backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
        for sample in entry.sample_inputs("cpu", dtype, requires_grad=backward):
            yield partial(run_sample, entry, (sample.input, sample.args, sample.kwargs))


def layer_programs(entry, training):
    for sample in entry.module_inputs_func(entry, "cpu", torch.float32, training, training):
        if sample.forward_input is not None:
            layer = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            yield partial(run_layer, layer.train(training), sample.forward_input)


def fused_programs():
    """No sample of `module_db` reaches the fused inference kernels."""
    x = torch.randn(2, 8, 16)
    encoder = torch.nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval()
    yield partial(run_layer, encoder, FunctionInput(x))
    yield partial(run_layer, encoder.self_attn, FunctionInput(x, x, x))


def run_layer(layer, given):
    with torch.set_grad_enabled(layer.training):  # the fused inference kernels run only without it
        outputs = tree_leaves(layer(*given.args, **given.kwargs))
    live = [output for output in outputs if getattr(output, "requires_grad", False)]
    # A sample runs twice, and some inputs have a graph of their own.
    torch.autograd.backward(live, [torch.ones_like(output) for output in live], retain_graph=True)
    return outputs


class Ops(TorchDispatchMode):
    """Notes how many elements each op makes."""

    def __init__(self):
        super().__init__()
        self.sizes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.sizes[func] += sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def covering(programs):
    """The largest sample, and each other one that reaches an op which those before it do not."""
    surveyed, seen = [], set()
    for program in programs:
        # One that raises does not run without compmode either.
        with contextlib.suppress(Exception), Ops() as ops:
            program()
            surveyed.append((+ops.sizes, program))
    for sizes, program in sorted(surveyed, key=lambda pair: -pair[0].total()):
        if not sizes.keys() <= seen:
            seen |= sizes.keys()
            yield program


def sweep_entry(programs, connection):
    logger.disable("compmode")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    counts, faults, culprits = Counter(), Faults(), []
    for program in covering(programs()):
        counts["ran"] = 1
        try:
            with faults, compmode.comparison_mode(devices="cpu", repair=True) as run:
                program()
        except Exception as error:
            print(f"  {error!r:.300}")
            counts["raised"] = 1
        culprits += run.culprits
    counts["with a culprit"] = int(bool(culprits))
    counts["faults"], counts["culprits"] = len(faults.planted), len(culprits)
    counts["culprits in backward"] = sum(m.forward_stack is not None for m in culprits)
    counts["out of time"] = sum("ran out of time" in m.diagnosis for m in culprits)
    counts["diagnosis raised"] = sum("the diagnosis raised" in m.diagnosis for m in culprits)
    connection.send(counts)


def in_worker(programs):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(target=sweep_entry, args=(programs, theirs))
    worker.start()
    worker.join(PATIENCE)
    if worker.exitcode is None:
        worker.kill()
        worker.join()
        return Counter(hung=1)
    return Counter(died=1) if worker.exitcode else ours.recv()


def entries():
    for entry in op_db:
        yield entry.full_name, partial(op_programs, entry)
    for entry in module_db:
        for mode in ("train", "eval"):
            yield f"{entry.name}.{mode}", partial(layer_programs, entry, mode == "train")
    yield "fused transformer", fused_programs


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planted_faults", description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="such as 'nn.LSTM.*'")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # OpenMP's threads would not come along into a worker
    totals = Counter()
    for name, programs in entries():
        if any(fnmatchcase(name, glob) for glob in options.only):
            counts = in_worker(programs)
            totals.update(counts, entries=1)
            for failure in filter(counts.get, FAILURES):
                print(f"{failure.upper()}: {name}", flush=True)
    names = ("entries", "ran", "with a culprit", "faults", "culprits", "culprits in backward", "out of time")
    for name in (*names, *FAILURES):
        print(f"{name}: {totals[name]:,}")
    return int(any(totals[failure] for failure in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
