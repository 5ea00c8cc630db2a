"""Finds the smallest fault that the judge sees, by dtype and op, to within a factor of 1.25."""

import torch
import torch.nn.functional as F

import compmode

OPS = {
    "exp": (torch.exp, [(64, 256)]),
    "matmul, 1,024 terms": (torch.matmul, [(64, 1024), (1024, 256)]),
    "softmax over 256": (lambda x: x.softmax(-1), [(64, 256)]),
    "layer norm over 256": (lambda x: F.layer_norm(x, (256,)), [(64, 256)]),
    "attention, 128 keys": (F.scaled_dot_product_attention, [(1, 4, 128, 64)] * 3),
}


def scaled(exact, size):
    return exact * (1 + size)


def one_element(exact, size):
    """An element of middling size is off by that share of itself."""
    flat = exact.flatten().clone()
    flat[flat.abs().argsort()[flat.numel() * 3 // 4]] *= 1 + size
    return flat.view(exact.shape)


def smallest_seen(reference, inputs, fault):
    """Walks down from a gross fault, so that every larger size was seen too."""
    exact, dtype = reference(*(x.double() for x in inputs)), inputs[0].dtype
    size, seen = 2000 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 0.5, None
    while True:
        output = fault(exact, size).to(dtype)
        try:
            compmode.check(lambda *_, output=output: output, reference, *inputs)
        except compmode.MismatchError:
            seen, size = size, size / 1.25
        else:
            return seen


def main():
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16
    print("| op | fault |", " | ".join(str(dtype).removeprefix("torch.") for dtype in dtypes), "|")
    print("|---" * (2 + len(dtypes)) + "|")
    for name, (reference, shapes) in OPS.items():
        for label, fault in (("wrong scale", scaled), ("one element", one_element)):
            cells = []
            for dtype in dtypes:
                torch.manual_seed(0)
                seen = smallest_seen(reference, [torch.randn(shape).to(dtype) for shape in shapes], fault)
                cells.append(
                    "not seen" if seen is None else f"{seen:.1e}" if seen < 1e-4 else f"{seen * 100:.2g}%"
                )
            print(f"| {name} | {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
