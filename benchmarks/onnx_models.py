"""Healthy pretrained models on an ONNX runtime: `python -m benchmarks.onnx_models [RUNTIME] [MODEL ...]`."""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from loguru import logger

import compmode.onnx

TOKENS = {"batch_size": 2, "sequence_length": 32}
IMAGE = (1, 3, 224, 224)


def minilm(folder, file="model"):
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def resnet(folder):
    path = folder / "resnet.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, (torch.zeros(IMAGE),), path, input_names=["image"], dynamo=False)
    return path


def float16(source, folder):
    """With float32 inputs and outputs."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = folder / f"{source.stem}-float16.onnx"
    if not path.exists():
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)
    return path


def qdq(source, folder):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter([{"image": np.random.default_rng(1).standard_normal(IMAGE, np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    path = folder / f"{source.stem}-qdq.onnx"
    if not path.exists():
        kinds = {
            "activation_type": quantization.QuantType.QUInt8,
            "weight_type": quantization.QuantType.QUInt8,
        }
        quantization.quantize_static(source, path, Images(), quantization.QuantFormat.QDQ, **kinds)
    return path


MODELS = {
    "minilm": minilm,
    "minilm-float16": lambda folder: float16(minilm(folder), folder),
    "minilm-int8": lambda folder: minilm(folder, "model_quantized"),
    "resnet": resnet,
    "resnet-float16": lambda folder: float16(resnet(folder), folder),
    "resnet-qdq": lambda folder: qdq(resnet(folder), folder),
}


def cpu_seconds():
    """Of this process and of the workers that have ended."""
    return sum(os.times()[:4])


def main(runtime="onnxruntime", *names):
    logger.remove()
    compare, failed = compmode.onnx.compare, False
    print(f"| model on {runtime} | nodes checked | mismatches | unchecked | seconds | CPU seconds |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in names or MODELS:
            path = MODELS[name](Path(folder))
            began, spent = time.perf_counter(), cpu_seconds()
            run = compare(path, runtime=runtime, shapes=TOKENS if "minilm" in name else None)
            unchecked = sum(entry.count for entry in run.unchecked)
            times = f"{time.perf_counter() - began:.0f} | {cpu_seconds() - spent:.0f}"
            print(f"| {name} | {run.checked} | {run.mismatch_count} | {unchecked} | {times} |", flush=True)
            if not run.ok:
                failed = True
                print(*run.culprits[:3], run.summary(), sep="\n", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
