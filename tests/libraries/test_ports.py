"""`compare_modules` on ports to MLX and to Flax NNX, and on weights that torchao has quantized."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compmode
from compmode.modules import ranking
from tests.modules.runs import diff, record
from tests.optional import needs

TOKENS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(50, 32), nn.Sequential(Block(), Block())
        self.head = nn.Linear(32, 50)
        self.embed.weight.data /= 20

    def forward(self, input_ids):
        return self.head(self.blocks(self.embed(input_ids)))


def in_mlx(reference, eps=1e-5, is_exact=True):
    mx, layers = needs("mlx.core"), needs("mlx.nn")

    class Layer(layers.Module):
        def __init__(self, eps, act):
            super().__init__()
            self.norm, self.act = layers.LayerNorm(32, eps), act
            self.up, self.down = layers.Linear(32, 64), layers.Linear(64, 32)

        def __call__(self, x):
            return x + self.down(self.act(self.up(self.norm(x))))

    class Port(layers.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = layers.Embedding(50, 32), layers.Linear(32, 50)
            self.layers = [
                Layer(eps, layers.gelu),
                Layer(1e-5, layers.gelu if is_exact else layers.gelu_approx),
            ]

        def __call__(self, tokens):
            x = self.embed(tokens)
            for layer in self.layers:
                x = layer(x)
            return self.head(x)

    named = reference.state_dict().items()
    return Port().load_weights([(name.replace("blocks", "layers"), mx.array(x.numpy())) for name, x in named])


def in_nnx(reference, eps=1e-5, is_exact=True):
    nnx, jnp = needs("flax.nnx"), needs("jax.numpy")
    rngs = nnx.Rngs(0)

    def array(x):
        return jnp.asarray(x.detach().numpy())

    def linear(theirs):
        made = nnx.Linear(theirs.in_features, theirs.out_features, rngs=rngs)
        made.kernel[...], made.bias[...] = array(theirs.weight.T), array(theirs.bias)
        return made

    class Layer(nnx.Module):
        def __init__(self, theirs, eps, is_exact):
            self.norm, self.is_exact = nnx.LayerNorm(32, epsilon=eps, rngs=rngs), is_exact
            self.up, self.down = linear(theirs.up), linear(theirs.down)
            self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)

        def __call__(self, x):
            return x + self.dropout(self.down(nnx.gelu(self.up(self.norm(x)), approximate=not self.is_exact)))

    class Port(nnx.Module):
        def __init__(self):
            self.embed, self.head = nnx.Embed(50, 32, rngs=rngs), linear(reference.head)
            self.embed.embedding[...] = array(reference.embed.weight)
            self.layers = nnx.List(map(Layer, reference.blocks, (eps, 1e-5), (True, is_exact)))

        def __call__(self, tokens):
            x = self.embed(tokens)
            for layer in self.layers:
                x = layer(x)
            return self.head(x)

    return Port()


@pytest.mark.parametrize("port", [in_mlx, in_nnx])
def test_a_right_port_is_ok_and_is_left_as_it_was(port):
    candidate = port(reference := Reference())
    call = type(candidate.head).__call__
    run = compmode.compare_modules({"input_ids": TOKENS}, reference, candidate)
    assert (run.ok, run.checked) == (True, 11), run.summary()
    assert "paired: layers.*.up = blocks.*.up (2)" in run.summary()
    assert type(candidate.head).__call__ is call
    with pytest.raises(compmode.ConfigError, match="gradients=True needs"):
        compmode.compare_modules(TOKENS, reference, candidate, gradients=True)


@pytest.mark.parametrize("port", [in_mlx, in_nnx])
def test_each_fault_of_a_port_is_named(port):
    reference = Reference()
    run = compmode.compare_modules(TOKENS, reference, port(reference, eps=1e-6, is_exact=False))
    assert [culprit.module for culprit in run.culprits] == ["layers.0.norm", "layers.1"]
    assert "is 1e-06 in the candidate" in run.culprits[0].diagnosis


def test_a_port_in_bfloat16_is_ok():
    candidate = in_mlx(reference := Reference())
    candidate.set_dtype(needs("mlx.core").bfloat16)
    run = compmode.compare_modules(TOKENS, reference, candidate)
    assert run.ok, run.summary()


def test_weights_that_torchao_has_quantized(tmp_path, monkeypatch):
    ao = needs("torchao.quantization")
    quantized = copy.deepcopy(reference := Reference())
    ao.quantize_(quantized, ao.Int8WeightOnlyConfig(), lambda _, path: path == "blocks.1.up")
    (culprit,) = compmode.compare_modules(TOKENS, reference, quantized).culprits
    assert (culprit.module, "off the reference's blocks.1.up.weight" in culprit.diagnosis) == (
        "blocks.1.up",
        True,
    )
    assert compmode.compare_modules(TOKENS, quantized, copy.deepcopy(quantized)).ok
    monkeypatch.chdir(tmp_path)
    for name, model in (("a", reference), ("b", quantized)):
        record(name, torch.no_grad()(lambda model=model: model(TOKENS)))
    assert "first beyond rounding in blocks.1.up (step 0): weights of" in diff()[1]


@pytest.mark.parametrize("port", [in_mlx, in_nnx])
def test_the_narrow_layer_of_a_port_is_ranked_and_kept(port):
    narrow = copy.deepcopy(reference := Reference())
    narrow.blocks[1].up.weight.data = narrow.blocks[1].up.weight.data.bfloat16().float()
    found = compmode.sensitivity(TOKENS, reference, port(narrow), max_error=1e-5)
    assert found.keep == ["layers.1.up"]
    assert found.layers[0].error == pytest.approx(found.error, rel=0.25)


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_layers_that_torchao_has_quantized_are_ranked(config, monkeypatch):
    monkeypatch.setattr(ranking, "_DIRECTIONS", 256)  # so that a bias would stand out from the noise
    ao, reference = needs("torchao.quantization"), Reference()

    def quantized(is_narrow):
        ao.quantize_(
            model := copy.deepcopy(reference),
            getattr(ao, config)(),
            lambda module, path: isinstance(module, nn.Linear) and is_narrow(path),
        )
        return model

    found = compmode.sensitivity(TOKENS, reference, quantized(bool))
    assert [layer.error > 0 for layer in found.layers].count(True) == 5
    for layer in found.layers[:5]:
        alone = quantized(layer.module.__eq__)(TOKENS) - reference(TOKENS)
        assert layer.error == pytest.approx((alone.norm() / reference(TOKENS).norm()).item(), rel=0.1)
