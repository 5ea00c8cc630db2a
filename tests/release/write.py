"""Writes one release's files. Run it once for each release, and never again for an earlier one.

    mkdir /tmp/release && cd /tmp/release
    ln -s VENV venv && ln -s CHECKOUT_OF_THE_RELEASE source
    mkdir tests && cp -r THIS_FOLDER tests/release
    PYTHONPATH=source:tests/release/user venv/bin/python -m tests.release.write v1_2_3

Then copy v1_2_3 here. Reports and reproducers hold absolute paths, which the links keep neutral.
"""

import importlib
import json
import os
import pickle
import sys
from pathlib import Path

import jax.numpy as jnp
import mlx.core as mx
import onnx.parser
import pytest
import torch
import user_kernels as user

import compmode
import compmode.onnx
from compmode import checkers, sim
from tests.release import surface
from tests.release.common import CONFORMANCE, command, planted


def randn(*shape):
    return torch.randn(shape, device="sim")


def checked(work, instrument=(), **options):
    def write():
        with compmode.comparison_mode(report="report", instrument=instrument, **options) as run:
            work()
        return run.culprits[0].reproducer

    return write


def model():
    layers = torch.nn.Sequential(torch.nn.Linear(3, 40, bias=False), torch.nn.Tanh(), torch.nn.Linear(40, 2))
    layers.to("sim")(randn(2, 3)).neg()
    compmode.operation(name="user.no_golden")(lambda x: x)(randn(2))


def minimized(function, inputs, **options):
    graph = torch.fx.symbolic_trace(function)
    return lambda: compmode.minimize(graph, inputs, user.backend, **options).save("graphs")[0]


def onnx_node():
    text = (
        '<ir_version: 10, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { a = Neg(x) y = Tanh(a) }'
    )
    run = compmode.onnx.compare(
        onnx.parser.parse_model(text), runtime="user_runtime:Runtime", report="report"
    )
    return run.culprits[0].reproducer


def shrunk(path):
    assert command("shrink", path)[0] == 0
    return path.replace(".py", "_shrunk.py")


def write_reproducers():
    found = {}

    def add(name, write, fault=None, library=None, shrinks=True):
        entry = {"fault": fault, "library": library, "shrinks": shrinks}
        with planted(entry):
            found[name] = {"path": os.path.relpath(write()), **entry}

    x, on_sim, probabilities = torch.linspace(1, 2, 4), randn(4), torch.tensor([0.5, 0, 0.5], device="sim")
    add("aten", checked(model, exclude="aten.neg"), ["tail_tile", "mm"])
    add("shrunk", lambda: shrunk(found["aten"]["path"]), ["tail_tile", "mm"])
    add("aliased", checked(lambda: on_sim[1:3].add_(on_sim[3], alpha=2.5)), ["scale", "add_"])
    add("rule", checked(lambda: probabilities.multinomial(1)), ["impossible_class"])
    add("checker", checked(on_sim.exp, checker="ulp:4"), ["scale", "exp"])
    plain = {"a": [1, None], "b": ("text", True), "c": slice(1, 2), "d": 1j, "e": float("inf")}
    plain |= {"f": torch.half, "g": torch.device("cpu"), "h": {"key": torch.channels_last}}
    add("wrapped", checked(lambda: user.double(x, **plain)))
    add("numpy", checked(lambda: user.double(x.numpy())))
    add("adapter", checked(lambda: user.double(user.Box(x))))
    add("shipped golden", checked(lambda: user.relu(x)))
    add("lambda golden", checked(lambda: user.triple(x.clone())))
    add("autograd function", checked(lambda: user.Double.apply(x)))
    leaf = x.clone().requires_grad_()
    add("backward", checked(lambda: user.DoubleWithBackward.apply(leaf).backward(x)), shrinks=False)
    add("compute", checked(lambda: user.double(x), compute="float32"))
    add("profile", checked(on_sim.exp, profile="cuda"), ["scale", "exp"])
    add("custom op", checked(lambda: user.halve(on_sim)))
    for library, array in (("jax.numpy", jnp.asarray(x.numpy())), ("mlx.core", mx.array(x.numpy()))):
        module, name = importlib.import_module(library), library.partition(".")[0]
        work = lambda module=module, array=array: module.tanh(array)  # noqa: E731
        add(name, checked(work, name), library=library)
        add(f"{name} checker", checked(work, name, checker="allclose"), library=library, shrinks=False)
    add("graph", minimized(lambda x: x.cos(), [on_sim], checker=checkers.AllClose()), shrinks=False)
    add("graph of modules", minimized(torch.nn.Sequential(torch.nn.Linear(4, 2)), [x]), shrinks=False)
    compiled = torch.compile(lambda x: x.sin(), backend=compmode.checked_backend(user.backend))
    add("checked backend", checked(lambda: compiled(x)), shrinks=False)
    add("onnx", onnx_node, library="onnx", shrinks=False)
    return found


def write_optional_tables():
    """The tables `imprecise` and `non_finite` exist only in a report that has such findings."""
    with compmode.comparison_mode(report="report"):
        user.imprecise(torch.randn(64, 64, dtype=torch.bfloat16))
        torch.full((2,), -1.0, device="sim").log().sum().item()


def write_pickles():
    x = torch.linspace(1, 2, 4)
    with user.fault():
        with pytest.raises(compmode.MismatchError) as raised:
            compmode.check(user.double, user.doubled, x)
        with pytest.raises(compmode.MismatchError) as verified:
            compmode.verify([x], user.doubled, user.double)
    things = {"mismatch": raised.value.mismatch, "error": raised.value, "verify error": verified.value}
    Path("findings.pickle").write_bytes(pickle.dumps(things, protocol=4))


def valid(refusing):
    """The names that the error for an unknown one lists."""
    with pytest.raises(compmode.ConfigError) as raised:
        refusing(no_such_name=1)
    return str(raised.value).partition("Valid: ")[2].split(", ")


def save(name, data):
    Path(name).write_text(json.dumps(data, indent=1) + "\n")


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    torch.manual_seed(0)
    save(
        "surface.json",
        {
            "names": {module: surface.names(module) for module in surface.MODULES},
            "results": surface.results(),
            "commands": surface.commands(),
            "packaging": surface.packaging(),
            "options": valid(compmode.comparison_mode),
            "faults": {name: valid(lambda name=name, **k: sim.fault(name, **k)) for name in sim.FAULTS},
        },
    )
    save("reproducers.json", write_reproducers())
    write_optional_tables()
    user.record_job("job")
    command("show", "job", "--json", "job.json")
    write_pickles()
    command("show", "report", "--json", "show.json", "--junit", "show.xml")
    with user.fault():
        command(*CONFORMANCE, "--json", "conformance.json")
    for page in Path().rglob("*.html"):
        page.unlink()  # it is large, and nothing reads it back


if __name__ == "__main__":
    main(sys.argv[1])
