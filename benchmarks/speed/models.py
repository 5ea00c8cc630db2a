"""Inference and training, against the same work in the golden's dtype. The weights are random."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

from benchmarks.device.workloads import UNet
from benchmarks.speed.measures import added_row

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class QuickMatmul(TorchDispatchMode):
    """Beneath the plain and the checked run alike: a bfloat16 matmul as a float32 one, rounded once.

    Without bfloat16 hardware torch's own takes seven goldens, and the noise in that would hide what is added.
    """

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return op(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return op(*args, **(kwargs or {}))


def layer_local():
    with QuickMatmul():
        yield added_row("Llama layer, bfloat16, local", (0.6, 0.25), *_layers(), steps=3, levels="local")


def layer_both():
    with QuickMatmul():
        yield added_row("Llama layer, bfloat16, local and global", (2.0, 1.3), *_layers(), steps=3)


def _layers():
    """Width 2,048 and 1,024 tokens, in bfloat16 and in float32."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=2048, intermediate_size=5632, num_hidden_layers=1, num_key_value_heads=4
    )
    layer, x = transformers.LlamaModel(config).layers[0].eval(), torch.randn(1, 1024, 2048)
    turns = modeling_llama.LlamaRotaryEmbedding(config)(x, torch.arange(1024)[None])

    def forward(dtype):
        own, given, *own_turns = (each.to(dtype) for each in (copy.deepcopy(layer), x, *turns))
        return torch.no_grad()(lambda: own(given, position_embeddings=own_turns))

    return forward(torch.bfloat16), forward(torch.float32)


def llama_training():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8000, hidden_size=512, intermediate_size=1376, num_hidden_layers=2, num_attention_heads=8
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(8000, (2, 256))
    # Its own loss is in float32, whatever the model's dtype.
    yield _training(
        "Llama",
        model,
        lambda m, _: F.cross_entropy(m(tokens).logits.flatten(0, 1), tokens.roll(-1, 1).flatten()),
    )


def unet_training():
    torch.manual_seed(0)
    images, targets = torch.randn(4, 3, 128, 128), torch.randn(4, 3, 256, 256)
    yield _training("UNet", UNet(), lambda m, dtype: F.mse_loss(m(images.to(dtype)), targets.to(dtype)))


def swin_training():
    torch.manual_seed(0)
    config = transformers.SwinConfig(depths=[2, 2, 2], num_heads=[3, 6, 12], num_labels=1000)
    model = transformers.SwinForImageClassification(config)
    images, labels = torch.randn(2, 3, 224, 224), torch.randint(1000, (2,))
    yield _training("Swin", model, lambda m, dtype: F.cross_entropy(m(images.to(dtype)).logits, labels))


def training_step(model, loss_of):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def _training(name, model, loss_of):
    plain, wide = (
        training_step(copy.deepcopy(model).to(dtype), lambda m, dtype=dtype: loss_of(m, dtype))
        for dtype in (torch.float32, torch.float64)
    )
    case = f"{name} training step with clipping and AdamW, float32, local and global"
    return added_row(case, (5, 2.5), plain, wide, steps=2)
