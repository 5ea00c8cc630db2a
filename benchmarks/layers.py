"""Where it began, on other people's architectures: `non_finite`, `compare_modules` and `diff --values`.

Exits 1 on a finding in a healthy model, or if a planted fault is not the only culprit.
"""

import argparse
import contextlib
import copy
import random
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from loguru import logger

import compmode
from benchmarks.speed.architectures import ARCHITECTURES
from compmode.modules import diffing, loading
from compmode.reports.store import merging


def built(name, seed):
    torch.manual_seed(seed)
    model, inputs, loss_of = ARCHITECTURES[name]()
    if "input_ids" in inputs:
        lengths = torch.tensor([[32], [21]])
        inputs = {key: x[:, :32].contiguous() for key, x in inputs.items()}
        inputs["attention_mask"] = (torch.arange(32) < lengths).long()
    return model.eval(), inputs, loss_of


def unlabelled(model, inputs):
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        inputs = {**inputs, "decoder_input_ids": inputs["labels"]}
    return {key: x for key, x in inputs.items() if key != "labels"}


def eager(model):
    twin = copy.deepcopy(model)
    if hasattr(twin, "set_attn_implementation"):
        twin.set_attn_implementation("eager")
    return twin


def spoilt(model, inputs, seed):
    """A copy with one layer's weight 10% too large, and that layer's path."""
    twin, ran = copy.deepcopy(model), []
    kinds = torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.LayerNorm
    tied = Counter(id(x) for _, x in twin.named_parameters(remove_duplicate=False))
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, layer in twin.named_modules():
            if isinstance(layer, kinds) and tied[id(layer.weight)] == 1:
                hooks.enter_context(layer.register_forward_hook(lambda *_, path=path: ran.append(path)))
        twin(**inputs)
        path = random.Random(seed).choice(ran) if ran else ""
        next(twin.get_submodule(path).parameters()).mul_(1.1)
    return twin, path


def non_finite(model, inputs, loss_of, seed):
    if "attention_mask" in inputs:
        inputs = {**inputs, "attention_mask": inputs["attention_mask"].flip(-1)}  # rows that are masked whole
    for dtype in (torch.float16, torch.bfloat16):
        twin, scaler = eager(model).train(), torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
        optimizer = torch.optim.SGD(twin.parameters(), 1e-3)
        with compmode.comparison_mode(devices="cpu", diagnose=0) as run, torch.backends.mkldnn.flags(False):
            with torch.autocast("cpu", dtype):
                loss = loss_of(twin(**inputs))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
        yield f"no NaN under {dtype} autocast", not run.non_finite, "\n".join(map(str, run.non_finite))


def ports(model, inputs, _, seed):
    inputs = unlabelled(model, inputs)
    healthy = {
        "bfloat16 against float32": (copy.deepcopy(model).bfloat16(), False),
        "eager against fused attention": (eager(model), False),
        "the same, with gradients": (eager(model), True),
    }
    for title, (candidate, gradients) in healthy.items():
        run = compmode.compare_modules(inputs, model, candidate, gradients=gradients)
        yield title, run.ok, "\n".join([*map(str, run.culprits[:2]), *map(str, run.unchecked[:2])])
    twin, path = spoilt(model, inputs, seed)
    for dtype in (torch.float32, torch.bfloat16):
        run = compmode.compare_modules(inputs, model, twin.to(dtype), diagnose=0)
        found = {culprit.module for culprit in run.culprits}
        yield f"a wrong weight in {dtype}", found == {path}, f"planted in {path}, found in {found}"


def recording_of(work):
    with tempfile.TemporaryDirectory() as folder:
        with compmode.comparison_mode(record=True, report=folder, devices=(), report_budget="2GB"):
            work()
        return loading.load(merging.load(Path(folder, "report.sqlite")))


def recordings(model, inputs, loss_of, seed):
    def record(twin):
        dtype = next(twin.parameters()).dtype
        given = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        return recording_of(lambda: loss_of(twin(**given)).backward())

    first = record(copy.deepcopy(model))
    for title, twin in (("eager", eager(model)), ("bfloat16", copy.deepcopy(model).bfloat16())):
        with contextlib.suppress(NotImplementedError):  # the CPU lacks some losses in bfloat16
            diff = diffing.compare(first, record(twin))
            yield f"recorded: {title} agrees", diff.exit_status == 0, "\n".join(diff.lines())
    twin, path = spoilt(model, inputs, seed)
    diff = diffing.compare(first, record(twin))
    is_named = bool(diff.beyond) and diff.beyond[0].owner.ours.path == path
    yield "recorded: a wrong weight is named", is_named, f"planted in {path}\n" + "\n".join(diff.lines())


def updates(model, inputs, loss_of, _):
    def record(twin, rate=1e-4, autocast=False):
        optimizer = torch.optim.AdamW(twin.parameters(), rate)

        def train():
            for _ in range(3):
                optimizer.zero_grad()
                with torch.autocast("cpu", enabled=autocast):
                    loss = loss_of(twin(**inputs))
                loss.backward()
                optimizer.step()

        # On some processors oneDNN has no LSTM in bfloat16.
        with torch.backends.mkldnn.flags(not autocast):
            return recording_of(train)

    first = record(copy.deepcopy(model))
    diff = diffing.compare(first, record(eager(model)))
    yield "three AdamW steps: eager agrees", diff.exit_status == 0, "\n".join(diff.lines())
    diff = diffing.compare(first, record(eager(model), autocast=True))
    blamed = [event.describe(0) for event in diff.beyond if event.is_update]
    yield "three AdamW steps: under autocast no update is blamed", not blamed, "\n".join(blamed)
    diff = diffing.compare(first, record(eager(model), 2e-4))
    is_named = bool(diff.beyond) and diff.beyond[0].is_update
    yield "three AdamW steps: twice the learning rate is named", is_named, "\n".join(diff.lines())


PARTS = {part.__name__: part for part in (non_finite, ports, recordings, updates)}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--only", default="*", metavar="GLOB", help="architectures")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    logger.disable("compmode")
    tried, right = Counter(), Counter()
    for number, name in enumerate(ARCHITECTURES):
        for part in options.parts if fnmatchcase(name, options.only) else ():
            for title, is_right, details in PARTS[part](
                *built(name, options.seed), options.seed * 100 + number
            ):
                tried[title] += 1
                right[title] += is_right
                if not is_right:
                    print(f"- {name}: {title}\n{details}", flush=True)
    print("\n| case | right |\n|---|---|")
    for title, number in tried.items():
        print(f"| {title.replace('torch.', '')} | {right[title]} of {number} |")
    return int(right != tried)


if __name__ == "__main__":
    sys.exit(main())
