"""Runs healthy pretrained models, and a training loop, in comparison mode. Exits 1 unless every run is ok."""

import argparse
import sys
import time

import torch
import transformers
from loguru import logger
from torch import nn

import compmode
import compmode.sim

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the dark forest."


def _image(size):
    """Smooth shapes with some grain, closer to a photograph than noise is."""
    coarse = nn.functional.interpolate(torch.randn(1, 3, 7, 7), size=size, mode="bicubic")
    return {"pixel_values": coarse + 0.1 * torch.randn_like(coarse)}


def _text(name):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))


def _speech(name):
    seconds = torch.arange(32000) / 16000
    audio = 0.3 * torch.sin(2 * torch.pi * 220 * seconds * (1 + seconds)) + 0.01 * torch.randn(32000)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    return {"input_features": features, "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])}


MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", _text),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        lambda name: {**_text(name), "decoder_input_ids": torch.tensor([[0, 37, 1704, 4216]])},
    ),
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda name: _image(96)),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", lambda name: _image(224)),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", _speech),
}
TRAINING = "training"


def pretrained(name, device, dtype):
    loader, make_inputs = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(name, dtype=dtype).to(device).eval()
    inputs = {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in make_inputs(name).items()}

    def forward():
        with torch.no_grad():
            return model(**inputs)

    return forward


def training(device, dtype, steps=20):
    """A small transformer under autocast, with dropout, gradient clipping and AdamW."""
    config = transformers.GPT2Config(
        vocab_size=200,
        n_positions=32,
        n_embd=64,
        n_layer=2,
        n_head=4,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def train():
        for _ in range(steps):
            tokens = ((torch.randint(200, (4, 1)) + 3 * torch.arange(32)) % 200).to(device)
            optimizer.zero_grad()
            with torch.autocast(device, dtype=dtype):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return train


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--only", default="", help="part of a model's name, or 'training'")
    parser.add_argument("--device", nargs="+", default=["cpu", "sim"])
    options = parser.parse_args(argv)
    logger.disable("compmode")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| model | device | dtype | checked | mismatches | unchecked | drift warning | seconds |")
    print("|---|---|---|---|---|---|---|---|")
    passed = True
    for name in (name for name in (*MODELS, TRAINING) if options.only in name):
        for device in options.device:
            for dtype in (torch.float16 if name == TRAINING else torch.float32, torch.bfloat16):
                torch.manual_seed(0)
                work = training(device, dtype) if name == TRAINING else pretrained(name, device, dtype)
                start = time.perf_counter()
                with compmode.comparison_mode(devices=device) as run:
                    work()
                drift = "yes" if "accumulated rounding" in run.summary() else "no"
                cells = (
                    name,
                    device,
                    dtype,
                    run.checked,
                    run.mismatch_count,
                    sum(u.count for u in run.unchecked),
                    drift,
                )
                print("|", " | ".join(map(str, cells)), f"| {time.perf_counter() - start:.0f} |", flush=True)
                if not run.ok or drift == "yes":
                    print(*run.mismatches[:3], run.summary(), sep="\n", file=sys.stderr)
                passed &= run.ok
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
