"""What it costs while it checks nothing."""

import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import compmode
from benchmarks.speed.measures import passing, seconds, side_by_side

_CALLS = 200_000
_NEW_MODULES = (
    "import sys; before = set(sys.modules); exec(sys.argv[1]); print(len(set(sys.modules) - before))"
)


def mode_off():
    def bare(a, b):
        return a

    wrapped = compmode.operation(golden=bare)(bare)
    found = side_by_side(
        9,
        **{
            name: lambda op=op: seconds(lambda: timeit.timeit("op(1, 2)", globals={"op": op}, number=_CALLS))
            for name, op in (("bare", bare), ("wrapped", wrapped))
        },
    )
    added = (found["wrapped"] - found["bare"]) / _CALLS * 1e6
    yield "a wrapped call, mode off", f"adds {added:.2f} µs", "0.3 µs", added <= 0.3

    os.environ["COMPMODE_FAST_DISPATCH"] = "1"
    is_bare = compmode.operation(golden=bare)(bare) is bare
    del os.environ["COMPMODE_FAST_DISPATCH"]
    measured = "it is the bare function" if is_bare else "it is wrapped"
    yield "with `COMPMODE_FAST_DISPATCH`", measured, "nothing", is_bare

    hook = (Path(compmode.__file__).parent / "boot/compmode.pth").read_text()
    command = [sys.executable, "-S", "-c", f"import site; {_NEW_MODULES}", hook]
    imported = int(subprocess.run(command, capture_output=True, check=True).stdout)
    yield "the start-up hook, `COMPMODE` unset", f"imports {imported} modules", "nothing", imported == 0


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def skipped_steps():
    """On a model so small that nearly all of its time is dispatch, which is the worst case."""
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=6, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.zeros(1, 4, dtype=torch.long)
    step = torch.no_grad()(lambda: model(tokens))

    def empty():
        with PassThrough():
            return statistics.median(seconds(step) for _ in range(30))

    def skipping(**options):
        times = []
        with passing(devices="cpu", **options) as run:
            while len(times) < 30:
                checked, time = run.checked, seconds(step)
                times += [time] if run.checked == checked else []
        return statistics.median(times)

    found = side_by_side(
        7, empty=empty, steps=lambda: skipping(steps=0), sample=lambda: skipping(sample=100_003)
    )
    for option in ("steps", "sample"):
        ratio = found[option] / found["empty"]
        yield f"a step that `{option}` skips", f"{ratio:.2f}x an empty dispatch mode", "1.3x", ratio <= 1.3
