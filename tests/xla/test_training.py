"""Whole training steps, against plain runs."""

import functools

import pytest
import torch
import torch.nn.functional as F
import torch_xla
import transformers
from torch import nn
from torch.testing import assert_close

import compmode
from tests import models
from tests.faults import kernel_bug

pytestmark = pytest.mark.xla


def step(build, optimizer_type=torch.optim.SGD):
    """The loss, gradients and new weights."""
    torch.manual_seed(0)
    torch_xla.sync()
    torch_xla.manual_seed(0)
    model, loss_of = build()
    optimizer = optimizer_type(model.to("xla").parameters(), lr=0.01)
    tokens = torch.randint(50, (2, 8)).to("xla")
    loss = loss_of(tokens)
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    weights = list(model.parameters())
    return [tensor.detach().cpu() for tensor in (loss, *(weight.grad for weight in weights), *weights)]


def transformer(dropout=0.1):
    model = nn.Sequential(nn.Embedding(50, 32), models.Block(32), nn.Dropout(dropout), nn.Linear(32, 50))
    return model, lambda tokens: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def test_a_transformer_gives_the_bits_of_a_plain_run_that_is_not_fused():
    build = functools.partial(transformer, dropout=0)  # eager mode draws other numbers
    with compmode.comparison_mode() as run:
        results = step(build, torch.optim.AdamW)
    assert run.ok, run.summary()
    assert run.checked > 300
    torch_xla.experimental.eager_mode(True)
    try:
        plain = step(build, torch.optim.AdamW)
    finally:
        torch_xla.experimental.eager_mode(False)
    assert_close(results, plain, rtol=0, atol=0)


def test_it_differs_from_a_fused_run_by_rounding_and_only_where_it_is_checked():
    plain = step(transformer)
    with compmode.comparison_mode() as run:
        assert_close(step(transformer), plain)
    assert run.ok, run.summary()
    with compmode.comparison_mode(steps="optimizer:5"):
        assert_close(step(transformer), plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "module"), [("_softmax", "1"), ("embedding_dense_backward", "0"), ("mm", "1.qkv")]
)
def test_a_fault_in_one_call_is_the_only_culprit(op, module):
    calls = []

    def spoil(result, *args):
        calls.append(op)
        return result * 1.01 if len(calls) == 1 else result

    with kernel_bug("XLA", op, spoil), compmode.comparison_mode() as run:
        step(transformer)
    assert [(culprit.op, culprit.module) for culprit in run.culprits] == [(f"aten.{op}.default", module)]
    assert all(mismatch.downstream for mismatch in run.mismatches[1:])
    assert not run.unchecked


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_positions=16, **sizes))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).bfloat16()


@pytest.mark.parametrize(("make", "error"), [(gpt2, 1e-6), (llama, 1e-2)])
def test_hugging_face_models(make, error):
    def build():
        model = make()
        return model, lambda tokens: model(tokens, attention_mask=tokens > 3, labels=tokens).loss

    with compmode.comparison_mode() as run:
        results = step(build)
    assert run.ok, run.summary()
    assert_close(results, step(build), rtol=0, atol=error)
