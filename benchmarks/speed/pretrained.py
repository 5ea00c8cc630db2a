"""Pretrained models, local and global, against the floor: a plain run, and one wide run per level."""

import copy

import torch
import transformers

from benchmarks.speed.measures import passing, seconds, side_by_side


def distilgpt2():
    name = "distilbert/distilgpt2"
    text = "The quick brown fox jumps over the lazy dog, and then it runs back into the dark forest. " * 8
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :128]
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    yield from _against_the_floor("distilgpt2, 128 tokens", model, tokens)


def resnet():
    torch.manual_seed(0)
    coarse = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), size=224, mode="bicubic")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    yield from _against_the_floor("resnet-50, 224x224", model, coarse + 0.1 * torch.randn_like(coarse))


def forward(model, given, dtype):
    model = copy.deepcopy(model).to(dtype).eval()
    given = given.to(dtype) if given.is_floating_point() else given
    return torch.no_grad()(lambda: model(given))


def _against_the_floor(name, model, given):
    """In float32. Without bfloat16 hardware, a slow plain run would be most of a 16-bit model's floor."""
    plain, wide = forward(model, given, torch.float32), forward(model, given, torch.float64)
    first_steps = []

    def checked():
        with passing(devices="cpu"):
            first_steps.append(seconds(plain))
            plain()  # the widened weights are kept from here on
            return seconds(plain)

    found = side_by_side(5, plain=lambda: seconds(plain), wide=lambda: seconds(wide), checked=checked)
    floor = found["plain"] + 2 * found["wide"]
    ratio, first = found["checked"] / floor, min(first_steps) / floor
    measured = f"{ratio:.2f}x the floor of {floor:.2f} s; {first:.2f}x in a run's first step"
    yield name, measured, "2x; then 1.25x", max(ratio, first) <= 2
