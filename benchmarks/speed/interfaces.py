"""The calls and commands beside a run, each on a small and a large input, with a right and a wrong kernel."""

import contextlib
import copy
import io
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from loguru import logger

import compmode
from benchmarks.speed.measures import seconds
from compmode import cli, sim

# The width, the layers and the tokens of a BERT, and the shape of one kernel's input.
SIZES = {"small": (64, 2, 16, (8, 64)), "large": (384, 6, 128, (2048, 1024))}


def _bert(width, layers, length):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=2000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        return_dict=False,
    )
    return transformers.BertModel(config, add_pooling_layer=False).eval(), torch.randint(2000, (2, length))


def _relu_for_gelu(graph, inputs):
    for node in (node for node in graph.graph.nodes if "gelu" in str(node.target)):
        node.target, node.kwargs = torch.relu, {}
    graph.recompile()
    return graph


def _fails(work):
    try:
        found = work()
    except compmode.MismatchError:
        return True
    return not getattr(found, "ok", True)


def _command(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return cli.main(list(map(str, words)))


def _works(size, is_wrong, folder):
    *shape, rows = SIZES[size]
    model, tokens = _bert(*shape)
    port = copy.deepcopy(model)
    if is_wrong:
        port.encoder.layer[-1].intermediate.intermediate_act_fn = torch.nn.ReLU()
    on_sim, sim_tokens = copy.deepcopy(model).to("sim"), tokens.to("sim")

    def on_device():
        with sim.fault("tail_tile", "gelu", tile=100) if is_wrong else contextlib.nullcontext():
            return on_sim(sim_tokens)[0]

    def kernel(x):
        return F.silu(x) * (1.01 if is_wrong and x.shape[-1] % 2 else 1)

    yield "the model alone", lambda: model(tokens)
    yield "`verify`", lambda: _expect(is_wrong, lambda: compmode.verify([tokens], model, port))
    yield (
        "`compare_modules`",
        lambda: _expect(is_wrong, lambda: compmode.compare_modules([tokens], model, port)),
    )
    backend = _relu_for_gelu if is_wrong else "eager"
    yield "`minimize`", lambda: compmode.minimize(model, [tokens], backend)
    yield (
        "`sweep`",
        lambda: _expect(is_wrong, lambda: compmode.sweep(kernel, F.silu, torch.randn(rows), seconds=10)),
    )
    yield "`blame`", lambda: compmode.blame(on_device)
    with compmode.comparison_mode(report=folder):
        on_device()
    yield "`show`", lambda: _command("show", folder)
    for reproducer in sorted((folder / "repro").glob("test_*.py"))[:1]:
        with sim.fault("tail_tile", "gelu", tile=100):
            yield "`shrink`", lambda path=reproducer: _command("shrink", path, "--seconds", 20)


def _expect(is_wrong, work):
    if _fails(work) != is_wrong:
        raise RuntimeError("a figure means nothing with the wrong verdict")


@torch.no_grad()
def interfaces():
    logger.disable("compmode")
    times = {}
    for size in ("small", *SIZES):  # the first pass pays for the imports
        for is_wrong in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                for name, work in _works(size, is_wrong, Path(folder)):
                    times.setdefault(name, {})[size, is_wrong] = seconds(work)
    for name, found in times.items():
        parts = (
            f"{size}, {'wrong' if wrong else 'right'}: {time:.2g} s" for (size, wrong), time in found.items()
        )
        yield name, "; ".join(parts), "", None
