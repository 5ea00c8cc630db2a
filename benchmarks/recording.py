"""What `record` costs, as a multiple of the plain step's CPU time."""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
import transformers
from loguru import logger

import compmode


def llama(width, layers):
    sizes = {"num_attention_heads": width // 64, "num_hidden_layers": layers, "vocab_size": 4096}
    config = transformers.LlamaConfig(hidden_size=width, intermediate_size=width * 8 // 3 // 64 * 64, **sizes)
    return transformers.LlamaForCausalLM(config)


def training(width, layers, batch):
    model, ids = llama(width, layers), torch.randint(4096, batch)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def inference(width, layers, batch):
    model, ids = llama(width, layers).eval(), torch.randint(4096, batch)
    return torch.no_grad()(lambda: model(ids, use_cache=False))


STEPS = {
    "AdamW step, 512 wide, 4 layers, 4 x 256 tokens": lambda: training(512, 4, (4, 256)),
    "AdamW step, 1,024 wide, 2 layers, 2 x 256 tokens": lambda: training(1024, 2, (2, 256)),
    "AdamW step, 256 wide, 4 layers, 2 x 128 tokens": lambda: training(256, 4, (2, 128)),
    "forward, 512 wide, 4 layers, 4 x 256 tokens": lambda: inference(512, 4, (4, 256)),
}


def seconds(step, budget, repeats=5):
    """Of one step, after a first that makes the tables and reads the weights. Writing the files counts."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as run:
        if budget:
            run.enter_context(
                compmode.comparison_mode(record=True, devices=(), report=folder, report_budget=budget)
            )
        step()
        start = time.process_time()
        for _ in range(repeats):
            step()
        run.close()
        return (time.process_time() - start) / repeats


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recording", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    logger.disable("compmode")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Llama in float32 | plain | sketches alone | all values |\n|---|---|---|---|")
    for title, make in STEPS.items():
        step = make()
        times = [[seconds(step, budget) for budget in (None, "1kB", "8GB")] for _ in range(rounds)]
        ratios = (f"{statistics.median(each[n] / each[0] for each in times):.2f}" for n in (1, 2))
        print(
            f"| {title} | {statistics.median(each[0] for each in times):.2f} s | {' | '.join(ratios)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
