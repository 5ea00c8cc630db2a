"""Finding one faulty node of an ONNX model. Each tool's time is that of all its processes, from start-up."""

import tempfile
from pathlib import Path

from benchmarks.onnx_polygraphy import measure, resnet_at


def resnet():
    with tempfile.TemporaryDirectory() as folder:
        path = resnet_at(8, Path(folder))
        found = [measure(tool, path) for tool in ("compmode", "Polygraphy, every output marked")]
    names, _, (ours, theirs), peaks = zip(*found, strict=True)
    if set(names) != {"the node"}:
        raise RuntimeError(f"the tools name {names}")
    measured = f"{ours:.0f} s against {theirs:.0f} s; {peaks[0]:.1f} GB against {peaks[1]:.1f} GB"
    yield (
        "ONNX ResNet-50, batch 8, beside Polygraphy with every output marked",
        measured,
        "no slower",
        ours <= theirs,
    )
