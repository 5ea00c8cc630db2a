"""Times a prefill plainly, with goldens on the CPU, and with goldens on the device. The weights are random.

Exits 1 unless the device's goldens are at least 20 times as fast as the CPU's.
"""

import argparse
import sys
import time

import torch
import transformers

from benchmarks.speed.measures import passing

_TARGET = 20


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device.prefill", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=2048, help="the default has a billion parameters")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args(argv)
    config = transformers.LlamaConfig(
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    model = transformers.LlamaModel(config).eval().to(options.device, torch.bfloat16)
    tokens = torch.randint(config.vocab_size, (1, options.tokens)).to(options.device)

    @torch.no_grad()
    def seconds():
        start = time.perf_counter()
        model(tokens)
        torch.get_device_module(options.device).synchronize()
        return time.perf_counter() - start

    plain, checked = min(seconds() for _ in range(3)), {}
    print(f"{model.num_parameters():,} parameters, {options.tokens:,} tokens: {plain:.3g} s unchecked")
    for name in ("cpu", options.device):
        with passing(golden_device=name) as run:
            # By the fourth pass, the early calls that are also checked on the CPU are over.
            times = [seconds() for _ in range(2 if name == "cpu" else 4)]
        checked[name] = times[-1]
        print(
            f"goldens on {name}: {times[-1] / plain:.0f} times that; {times[0] / plain:.0f} in the first pass"
        )
    print(run.summary())
    ratio = checked["cpu"] / checked[options.device]
    print(f"goldens on {options.device} are {ratio:.1f} times as fast as the CPU's; the target is {_TARGET}")
    return int(ratio < _TARGET)


if __name__ == "__main__":
    sys.exit(main())
