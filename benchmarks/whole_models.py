"""False alarms and missed faults of `verify` on whole models: python -m benchmarks.whole_models

Each model has random weights, drawn anew for each seed. A healthy trial verifies the forward and the backward
of the compiled model. A faulty one scales its output by 0.1% in float32, and by 5% in 16 bits.
"""

import argparse
import time

import torch
import transformers
from torch import nn

import compmode

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 128}
ERRORS = {torch.float32: 1.001, torch.float16: 1.05, torch.bfloat16: 1.05}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        mask = (torch.arange(ids.shape[1]) < torch.tensor([[16], [11]])).long()
        return self.model(input_ids=ids, attention_mask=mask)[0]


def llama(depth):
    config = transformers.LlamaConfig(num_hidden_layers=depth, use_cache=False, **SIZES)
    return FirstOutput(transformers.LlamaForCausalLM(config)), torch.randint(128, (2, 16))


def bert(depth):
    config = transformers.BertConfig(num_hidden_layers=depth, **SIZES)
    return FirstOutput(transformers.BertModel(config)).eval(), torch.randint(128, (2, 16))


def convolutions(depth):
    layers = [[nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)] for _ in range(depth)]
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 36, 32)]
    return nn.Sequential(*(part for layer in layers for part in layer), *head), torch.randn(4, 8, 12, 12)


MODELS = {"llama": llama, "bert": bert, "convolutions": convolutions}


def verdict(*args, **kwargs):
    try:
        compmode.verify(*args, **kwargs)
    except compmode.MismatchError as error:
        return str(error)
    return None


def measure(name, depth, dtype, backend, seeds):
    alarms, caught, seconds = 0, 0, []
    for seed in range(seeds):
        torch.manual_seed(seed)
        model, x = MODELS[name](depth)
        model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
        compiled = torch.compile(model, backend=backend)
        compiled(x).sum().backward()  # so that compiling is not timed
        started = time.process_time()
        if alarm := verdict([x], model, compiled, with_backward=True):
            alarms += 1
            print(alarm)
        seconds.append(time.process_time() - started)
        caught += verdict([x], model, lambda x: compiled(x) * ERRORS[dtype]) is not None  # noqa: B023
    return alarms, caught, sorted(seconds)[seeds // 2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--depths", type=int, nargs="+", default=[2])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    options = parser.parse_args()
    print(
        "| model | layers | dtype | false alarms | faults caught | CPU seconds a check |\n" + "|---" * 6 + "|"
    )
    for name in options.models:
        for depth in options.depths:
            for dtype in options.dtypes:
                torch._dynamo.reset()
                seeds = options.seeds
                alarms, caught, seconds = measure(name, depth, getattr(torch, dtype), options.backend, seeds)
                figures = f"{alarms} of {seeds} | {caught} of {seeds} | {seconds:.1f}"
                print(f"| {name} | {depth} | {dtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
