"""Finds the smallest fault that the judge sees, by dtype and op, to within a factor of 1.25."""

import functools

import torch
import torch.nn.functional as F
from loguru import logger
from torch.utils._python_dispatch import TorchDispatchMode

import compmode

OPS = {
    "exp": (torch.exp, [(64, 256)]),
    "matmul, 1,024 terms": (torch.matmul, [(64, 1024), (1024, 256)]),
    "softmax over 256": (lambda x: x.softmax(-1), [(64, 256)]),
    "layer norm over 256": (lambda x: F.layer_norm(x, (256,)), [(64, 256)]),
    "attention, 128 keys": (F.scaled_dot_product_attention, [(1, 4, 128, 64)] * 3),
}
LARGE = torch.matmul, [(512, 1024), (1024, 256)]  # enough for checksums
CALLS = 20


def scaled(exact, size):
    return exact * (1 + size)


def one_element(exact, size):
    """An element of middling size is off by that share of itself."""
    flat = exact.flatten().clone()
    flat[flat.abs().argsort()[flat.numel() * 3 // 4]] *= 1 + size
    return flat.view(exact.shape)


def near_zero(exact, size):
    """The smallest element is off by that share of the output's RMS."""
    flat = exact.flatten().clone()
    flat[flat.abs().argmin()] += size * flat.square().mean().sqrt()
    return flat.view(exact.shape)


def one_row(exact, size):
    return torch.cat((exact[:1] * (1 + size), exact[1:]))


def two_in_a_column(exact, size):
    spoilt = exact.clone()
    spoilt[:2, 0] += size * exact.square().mean().sqrt()
    return spoilt


class Giving(TorchDispatchMode):
    """A device whose matmul gives that output."""

    def __init__(self, output):
        super().__init__()
        self.output = output

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.output.clone() if op is torch.ops.aten.mm.default else op(*args, **(kwargs or {}))


def failures(output, reference, inputs, calls, **options):
    """In so many calls of the ATen op. Checksums draw other weights for each."""
    with (
        Giving(output),
        compmode.comparison_mode(devices="cpu", levels="local", diagnose=0, **options) as run,
    ):
        for _ in range(calls):
            reference(*inputs)
    return run.culprit_count


def seen_by_checksums(*case):
    return failures(*case, CALLS) == CALLS


def seen_without_checksums(*case):
    return failures(*case, 1, require="aten.mm")


def seen_by_check(output, reference, inputs):
    try:
        compmode.check(lambda *_: output, reference, *inputs)
    except compmode.MismatchError:
        return True
    return False


def drawn(shapes, dtype):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def smallest_seen(reference, shapes, fault, dtype, is_seen=seen_by_check):
    """Walks down from a gross fault, so that every larger size was seen too."""
    inputs = drawn(shapes, dtype)
    exact = reference(*(x.double() for x in inputs))
    size, seen = 2000 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 0.5, None
    while is_seen(fault(exact, size).to(dtype), reference, inputs):
        seen, size = size, size / 1.25
    return "not seen" if seen is None else f"{seen:.1e}" if seen < 1e-4 else f"{seen * 100:.2g}%"


def heading(names, dtypes):
    print("|", " | ".join([*names, *(str(dtype).removeprefix("torch.") for dtype in dtypes)]), "|")
    print("|---" * (len(names) + len(dtypes)) + "|")


def of_the_judge():
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16
    heading(("op", "fault"), dtypes)
    for name, op in OPS.items():
        for label, fault in (("wrong scale", scaled), ("one element", one_element)):
            cells = (smallest_seen(*op, fault, dtype) for dtype in dtypes)
            print(f"| {name} | {label} |", " | ".join(cells), "|", flush=True)


def of_checksums():
    dtypes = torch.float32, torch.float16, torch.bfloat16
    heading(("fault",), dtypes)
    for label, fault in (
        ("wrong scale", scaled),
        ("wrong scale in one row", one_row),
        ("one element", one_element),
        ("one element near zero, against the output's RMS", near_zero),
    ):
        smallest = functools.partial(smallest_seen, *LARGE, fault)
        cells = (f"{smallest(d, seen_by_checksums)} ({smallest(d, seen_without_checksums)})" for d in dtypes)
        print(f"| {label} |", " | ".join(cells), "|", flush=True)
    reference, shapes = LARGE
    calls, cells = 25 * CALLS, []
    for dtype in dtypes:
        inputs = drawn(shapes, dtype)
        output = two_in_a_column(reference(*(x.double() for x in inputs)), 0.25).to(dtype)
        cells.append(f"{calls - failures(output, reference, inputs, calls)}")
    print(f"| two equal errors of 25% in one column: calls missed, of {calls} |", " | ".join(cells), "|")


if __name__ == "__main__":
    logger.disable("compmode")
    of_the_judge()
    print()
    of_checksums()
