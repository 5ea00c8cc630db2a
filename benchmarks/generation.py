"""`generate` on a left-padded batch against one forward of each sequence, by `compmode diff --values`.

A healthy model must agree. A fault is planted in one module, in decoding steps only, and must be named there.
Exits 1 if any trial goes wrong.
"""

import argparse
import contextlib
import random
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import transformers
from loguru import logger

import compmode
from compmode.modules import diffing, loading
from compmode.reports.store import merging

WIDTH, LAYERS, VOCABULARY, WINDOW = 64, 3, 200, 8
# Each product has a gain of about 1. With the usual 0.02, attention is uniform and ignores positions.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "initializer_range": WIDTH**-0.5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_HEADS = {"num_attention_heads": 4}
_LLAMA = _HEADS | {"num_key_value_heads": 2, "intermediate_size": 128, "head_dim": 16}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA2 = {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4}

DEBUGGED = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "gemma3_text": _LLAMA
    | {
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 16,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "mixtral": _LLAMA | _EXPERTS,
    "mamba": {"state_size": 8},
    "gpt2": _HEADS,
    "gpt_neox": _HEADS | {"intermediate_size": 128},
    "bloom": _HEADS,
    "phi": _HEADS | {"intermediate_size": 128},
}
HELD_OUT = {
    "opt": _HEADS | {"ffn_dim": 128, "word_embed_proj_dim": WIDTH, "init_std": WIDTH**-0.5},
    "falcon": _HEADS,
    "olmo2": _LLAMA,
    "cohere": _LLAMA,
    "starcoder2": _LLAMA | {"sliding_window": WINDOW},
    "gemma2": _LLAMA | {"sliding_window": WINDOW, "query_pre_attn_scalar": 16},
    "gpt_oss": _LLAMA | _EXPERTS | {"sliding_window": WINDOW},
    "olmoe": _HEADS | {"intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
    "mamba2": _MAMBA2,
    "lfm2": _HEADS
    | {"num_key_value_heads": 2, "intermediate_size": 128, "layer_types": ["conv", "full_attention", "conv"]},
}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXTS = (
    "The capital of France is Paris, and the capital of",
    "Once upon a time",
    "To sort a list of numbers in Python, you can call the built-in",
)


def built(name, dtype=torch.float32, seed=0):
    """The model, and three prompts of different lengths."""
    torch.manual_seed(seed)
    if name == PRETRAINED:
        prompts = map(torch.tensor, transformers.AutoTokenizer.from_pretrained(name)(list(_TEXTS)).input_ids)
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval(), list(prompts)
    config = transformers.AutoConfig.for_model(name, **_SIZES | (DEBUGGED | HELD_OUT)[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return model, [torch.randint(2, VOCABULARY, (length,)) for length in (9, 5, 12)]


def recorded(work, budget="2GB"):
    """The recording of `work()`, and its result."""
    with tempfile.TemporaryDirectory() as folder:
        with compmode.comparison_mode(record=True, report=folder, devices=(), report_budget=budget):
            result = work()
        return loading.load(merging.load(Path(folder, "report.sqlite"))), result


def generated(model, prompts, steps=6):
    """Each prompt with what follows it."""
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left")
        for each in (prompts, list(map(torch.ones_like, prompts)))
    )
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    found = model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)
    return [row[-len(prompt) - steps :] for row, prompt in zip(found, prompts, strict=True)]


@torch.no_grad()
def compared(model, prompts, fault=None):
    with fault or contextlib.nullcontext():
        engine, sequences = recorded(lambda: generated(model, prompts))
    trainer, _ = recorded(lambda: [model(each[None], use_cache=False) for each in sequences])
    return diffing.compare(trainer, engine)


def _is_decoding(args, kwargs):
    return next(x for x in (*args, *kwargs.values()) if torch.is_tensor(x)).shape[1] == 1


@contextlib.contextmanager
def _in_decoding(module, change):
    """`change(forward, args, kwargs)` takes the place of the module's forward in each decoding step."""
    original = module.forward
    module.forward = lambda *a, **k: change(original, a, k) if _is_decoding(a, k) else original(*a, **k)
    try:
        yield
    finally:
        del module.forward


def position(module):
    """Each new token is put one place too far."""

    def shifted(x):
        return x + 1 if torch.is_tensor(x) and x.dtype is torch.int64 and x.shape[-1] == 1 else x

    original = module.forward

    @contextlib.contextmanager
    def planted():
        module.forward = lambda *a, **k: original(
            *map(shifted, a), **{key: shifted(x) for key, x in k.items()}
        )
        try:
            yield
        finally:
            del module.forward

    return planted()


def stale(module):
    """The cache keeps the last token's entry, or its old state, in the place of the new one."""

    def change(forward, args, kwargs):
        cache = next(x for x in (*args, *kwargs.values()) if isinstance(x, transformers.Cache))
        layer = cache.layers[module.layer_idx]
        states = [
            x
            for name, held in vars(layer).items()
            if "states" in name
            for x in torch.utils._pytree.tree_leaves(held)
            if torch.is_tensor(x)
        ]
        before = [x.clone() for x in states]
        result = forward(*args, **kwargs)
        for x, old in zip(states, before, strict=True):
            x.copy_(old)
        for x in () if states else (layer.keys, layer.values):
            x[:, :, -1] = x[:, :, -2]
        return result

    return _in_decoding(module, change)


def window(module):
    """It sees one token fewer than `WINDOW`."""

    def change(forward, args, kwargs):
        mask = kwargs["attention_mask"]
        if mask is None:  # the window is full, and holds no padding
            mask = torch.ones(1, 1, 1, WINDOW, dtype=torch.bool)
        mask = mask.clone()
        mask[..., : 1 - WINDOW] = False if mask.dtype is torch.bool else torch.finfo(mask.dtype).min
        return forward(*args, **kwargs | {"attention_mask": mask})

    return _in_decoding(module, change)


def scale(module):
    """The scores are scaled for half the head's size."""

    def change(forward, args, kwargs):
        name = "scaling" if hasattr(module, "scaling") else "inv_norm_factor"
        setattr(module, name, (right := getattr(module, name)) * 2**0.5)
        try:
            return forward(*args, **kwargs)
        finally:
            setattr(module, name, right)

    return _in_decoding(module, change)


def places(model):
    """For each fault, the paths of the modules in which it can be planted."""
    named = dict(model.named_modules())
    mixers = [
        path
        for path in named
        if path.rpartition(".")[2] in ("self_attn", "attn", "attention", "self_attention", "mixer", "conv")
        and hasattr(named[path], "layer_idx")
    ]
    attentions = [path for path in mixers if "Attention" in type(named[path]).__name__]
    return {
        position: [
            path for path in named if path.rpartition(".")[2] in ("rotary_emb", "wpe", "embed_positions")
        ],
        stale: mixers,
        window: attentions,
        scale: [
            path
            for path in attentions
            if hasattr(named[path], "scaling") or model.config.model_type == "bloom"
        ],
    }


def trials(name, dtype, seed):
    model, prompts = built(name, dtype, seed)
    diff = compared(model, prompts)
    yield "healthy", diff.exit_status == 0, diff
    for fault, paths in places(model).items():
        if paths:
            path = random.Random(f"{name} {fault.__name__} {seed}").choice(paths)
            diff = compared(model, prompts, fault(model.get_submodule(path)))
            yield f"{fault.__name__} in {path}", bool(diff.beyond) and diff.beyond[0].owner_name == path, diff


def main(argv=None):
    sets = {"debugged": DEBUGGED, "held-out": HELD_OUT, "pretrained": [PRETRAINED]}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--only", default="*", metavar="GLOB", help="architectures")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args(argv)
    logger.disable("compmode")
    transformers.logging.set_verbosity_error()
    tried, right = Counter(), Counter()
    for title in options.sets:
        for name in (name for name in sets[title] if fnmatchcase(name, options.only)):
            for dtype, seed in (
                (dtype, seed) for dtype in (torch.float32, torch.bfloat16) for seed in options.seeds
            ):
                for trial, is_right, diff in trials(name, dtype, seed):
                    key = title, dtype, trial == "healthy"
                    tried[key] += 1
                    right[key] += is_right
                    if not is_right:
                        print(f"- {name}, {dtype}, seed {seed}: {trial}", *diff.lines(), sep="\n", flush=True)
    print("\n| models | dtype | healthy, and agree | faults named in their module |\n|---|---|---|---|")
    for title, dtype in dict.fromkeys(key[:2] for key in tried):
        cells = (f"{right[title, dtype, x]} of {tried[title, dtype, x]}" for x in (True, False))
        print(f"| {title} | {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |")
    return int(right != tried)


if __name__ == "__main__":
    sys.exit(main())
