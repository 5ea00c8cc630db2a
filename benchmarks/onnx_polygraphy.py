"""Time and memory to locate a planted fault, beside Polygraphy: `python -m benchmarks.onnx_polygraphy`.

It needs Linux, and `pip install polygraphy onnx-graphsurgeon`. The faulty runtime is onnxruntime with one
Conv of ResNet-50 1% too large. Polygraphy compares it with healthy onnxruntime at its default tolerances.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import Backend

FAULTY_NODE = "/resnet/encoder/stages.2/layers.3/layer/layer.1/convolution/Conv"
MODULE = "benchmarks.onnx_polygraphy"
BATCHES = (1, 8)


def planted(model):
    graph = model.graph
    for place, node in enumerate(graph.node):
        if node.name == FAULTY_NODE:
            graph.initializer.append(numpy_helper.from_array(np.array(1.01, np.float32), "fault"))
            scale = helper.make_node("Mul", ["unscaled", "fault"], [node.output[0]])
            node.output[0] = "unscaled"
            graph.node.insert(place + 1, scale)
            break
    return model


class Faulty(Backend):
    @classmethod
    def prepare(cls, model, device="CPU"):
        import onnxruntime.backend

        return onnxruntime.backend.prepare(planted(model), device)


def by_compmode(path):
    import compmode.onnx

    return [culprit.module for culprit in compmode.onnx.compare(path, runtime=f"{MODULE}:Faulty").culprits]


def polygraphy_failures(path, every_output):
    """The outputs that differ, in the model's order."""
    from polygraphy import constants
    from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator

    def load():
        return ModifyOutputs(OnnxFromPath(path), constants.MARK_ALL if every_output else None)()

    runners = [
        OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(model))) for model in (load, lambda: planted(load()))
    ]
    results = Comparator.compare_accuracy(Comparator.run(runners))
    ((iteration,),) = results[0].values()
    return [name for name, result in iteration.items() if not result]


def by_every_output(path):
    failed = polygraphy_failures(path, every_output=True)
    return [node.name for node in onnx.load(path).graph.node if node.output[0] in failed][:1]


def by_reduce(path):
    tool = "import sys; from polygraphy.tools import main; sys.exit(main())"
    check = [sys.executable, "-m", MODULE, "check", "polygraphy_debug.onnx"]
    command = [sys.executable, "-c", tool, "debug", "reduce", path, "-o", "reduced.onnx", "--check", *check]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [node.name for node in onnx.load("reduced.onnx").graph.node]


TOOLS = {
    "compmode": by_compmode,
    "Polygraphy, every output marked": by_every_output,
    "Polygraphy, `debug reduce`": by_reduce,
}


def tree_memory(pid):
    """In bytes, with shared pages counted once."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = [
            n for file in Path(f"/proc/{pid}/task").glob("*/children") for n in file.read_text().split()
        ]
    except OSError:
        return 0
    own = sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    return own + sum(map(tree_memory, children))


def measure(tool, path):
    """What it names, its seconds, its CPU seconds and its peak GB."""
    root = str(Path(__file__).parents[1])
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join((root, os.environ.get("PYTHONPATH", "")))}
    variables["ORT_DISABLE_TELEMETRY"] = "1"
    began, spent, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with (path.parent / "log").open("w+") as log:
        command = [sys.executable, "-m", MODULE, tool, path]
        with subprocess.Popen(command, cwd=path.parent, env=variables, stdout=log, stderr=log) as process:
            while process.poll() is None:
                peak = max(peak, tree_memory(process.pid))
                time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-3000:])
    found = (path.parent / "found").read_text().split()
    named = (
        "the node"
        if found == [FAULTY_NODE]
        else f"{len(found)} nodes, {'with' if FAULTY_NODE in found else 'without'} it"
    )
    return named, time.perf_counter() - began, sum(os.times()[2:4]) - spent, peak / 1e9


def resnet_at(batch, folder):
    from benchmarks.onnx_models import resnet

    model, path = onnx.load(resnet(folder)), folder / "batch.onnx"
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch
    onnx.save(model, path)
    return path


def main():
    tools = list(TOOLS) if importlib.util.find_spec("polygraphy") else ["compmode"]
    print("| batch | tool | names | seconds | CPU seconds | peak GB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for batch in BATCHES:
            path = resnet_at(batch, Path(folder))
            for tool in tools:
                named, wall, cpu, peak = measure(tool, path)
                print(f"| {batch} | {tool} | {named} | {wall:.0f} | {cpu:.0f} | {peak:.2f} |", flush=True)
    if len(tools) == 1:
        print("Polygraphy is not installed: pip install polygraphy onnx-graphsurgeon")


if __name__ == "__main__":
    if sys.argv[1:2] == ["check"]:
        sys.exit(bool(polygraphy_failures(sys.argv[2], every_output=False)))
    elif sys.argv[1:]:
        Path("found").write_text("\n".join(TOOLS[sys.argv[1]](sys.argv[2])))
    else:
        main()
