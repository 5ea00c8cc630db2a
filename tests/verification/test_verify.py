import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import compmode
from compmode import VerifyConfig, verify
from compmode.judge.case import NoVerdict
from compmode.verification import tape
from tests import models
from tests.optional import needs


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def fails(match=None):
    return pytest.raises(compmode.MismatchError, match=match)


def in_double(model):
    """Right, but with other bits than the model's, and with weights and buffers of its own."""
    twin = copy.deepcopy(model).double()
    twin.register_forward_pre_hook(lambda _, args: tuple(x.double() for x in args))
    twin.register_forward_hook(lambda _, args, output: output.float())
    return twin


class Narrow(nn.Module):
    def __init__(self, model, dtype=torch.float16, factor=1.0):
        super().__init__()
        self.model, self.dtype, self.factor = copy.deepcopy(model).to(dtype), dtype, factor

    def forward(self, x):
        return self.model(x.to(self.dtype)).float() * self.factor


def test_outputs_come_as_lists_and_a_list_matches_a_tensor():
    x = torch.randn(3, 4)
    own, compiled = verify([x], torch.sin, lambda x: [x.double().sin().float()])
    assert torch.equal(own[0], x.sin())
    assert (len(own), len(compiled)) == (1, 1)


def test_checks_come_in_order_and_each_can_be_switched_off():
    x = torch.randn(3, 4)
    config = VerifyConfig()
    steps = {
        "verify_size": "number of",
        "verify_dtype": "dtype",
        "verify_shape": "shape",
        "verify_values": "beyond",
    }
    for switch, message in steps.items():
        with pytest.raises(ValueError, match=message) as caught:
            verify([x], torch.sin, lambda x: (x.cos().double().flatten(), x), config)
        assert isinstance(caught.value, compmode.MismatchError)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        setattr(config, switch, False)
    verify([x], torch.sin, lambda x: (x.cos().double().flatten(), x), config)


def test_disabled_runs_both_and_says_so(logged):
    own, compiled = verify([torch.zeros(1)], torch.sin, torch.cos, VerifyConfig(enabled=False))
    assert (own[0].item(), compiled[0].item()) == (0, 1)
    assert "checked nothing" in logged[0]


def test_failure_names_the_path_and_dicts_match_by_key():
    x = torch.randn(8, 8)

    def model(x, *, scale):
        return {"a": x.exp(), "b": [x * scale, None, 3]}

    verify({"x": x, "scale": 2}, model, lambda x, scale: {"b": [x + x, None, 3], "a": x.exp()})
    with fails(r"output\['b'\]\[0\], float32\[8, 8\]"):
        verify([x], model, lambda x, scale: model(x, scale=2.01), kwargs={"scale": 2})
    with fails(r"output\['b'\]\[2\]"):
        verify([x], model, lambda x, scale: {"a": x.exp(), "b": [x * 2, None, 4]}, kwargs={"scale": 2})
    with fails("names of outputs"):
        verify([x], lambda x: {"a": x}, lambda x: {"b": x})


@pytest.mark.parametrize("depth", [1, 4])
def test_tolerance_follows_the_dtypes_inside(depth):
    model, x = models.transformer(depth)
    with torch.no_grad():
        verify([x], model, in_double(model))
        with fails():
            verify([x], model, Narrow(model, torch.float32, 1.001))
        for dtype in (torch.float16, torch.bfloat16):
            verify([x], model, Narrow(model, dtype))
            with fails():
                verify([x], model, Narrow(model, dtype, 1.05))


def test_casts_in_the_framework_model_and_autocast():
    model, x = models.transformer()
    half = Narrow(model)
    verify([x], half, torch.compile(half, backend=models.decomposing))
    with fails():
        verify([x], half, Narrow(model, factor=1.05))
    with torch.autocast("cpu", torch.bfloat16):
        verify([x], model, torch.compile(model, backend=models.decomposing), with_backward=True)
        with fails():
            verify([x], model, lambda x: model(x) * 1.05)


def test_a_float32_branch_stays_strict_beside_a_narrow_one():
    x = torch.randn(16, 16)
    with fails(r"output\[1\]"):
        verify([x], lambda x: (x.bfloat16().exp(), x.exp()), lambda x: (x.exp().bfloat16(), x.exp() * 1.001))


def test_an_unused_narrow_weight_loosens_nothing():
    model, x = models.transformer()
    wrong = Narrow(model, torch.float32, 1.001)
    wrong.spare = nn.Linear(2, 2).bfloat16()
    with fails():
        verify([x], model, wrong)


def test_a_model_that_works_out_of_sight_is_judged_by_its_weights_or_by_precision():
    model, x = nn.Linear(32, 32, bias=False), torch.randn(8, 32)
    weight = model.weight.detach().numpy().astype(np.float16)

    def opaque(x):
        return torch.from_numpy((x.numpy().astype(np.float16) @ weight.T).astype(np.float32))

    with fails():
        verify([x], model, opaque)
    verify([x], model, opaque, VerifyConfig(precision="float16"))
    wrapper = copy.deepcopy(model).half()
    wrapper.forward = opaque
    verify([x], model, wrapper)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask_dtype", [torch.int64, torch.float32])
def test_an_additive_mask_does_not_blind_it(dtype, mask_dtype):
    def attend(scores, mask):
        return (scores + (1.0 - mask.to(dtype)) * torch.finfo(dtype).min).softmax(-1)

    inputs = [torch.randn(32, 16, dtype=dtype), (torch.arange(16) < 12).to(mask_dtype)]
    verify(inputs, attend, lambda scores, mask: attend(scores.double(), mask).to(dtype))
    with fails():
        verify(inputs, attend, lambda scores, mask: attend(scores * 1.1, mask))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(4), 0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.mean(0)
        x[0].mul_(2)
        return self.norm(x) * self.calls + self.total


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_model_and_inputs_are_left_as_one_call_leaves_them(wrap):
    model, x = Stateful(), torch.randn(8, 4)
    plain, its_x = copy.deepcopy(model), x.clone()
    plain(its_x)
    verify([x], model, wrap(torch.compile(model, backend=models.decomposing)), with_backward=True)
    assert torch.equal(x, its_x)
    assert (model.calls, model.norm.weight.grad) == (1, None)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_wrong_writes_fail_and_are_undone():
    x, model = torch.randn(8, 4), nn.BatchNorm1d(4)
    other = copy.deepcopy(model)
    other.momentum = 0.2
    with fails("buffer 'running_mean' after the call"):
        verify([x], model, other)
    with fails(r"input\[0\] after the call"):
        verify([x.clone()], torch.relu_, torch.relu)
    before = x.clone()
    with fails(r"input\[0\] after the call"):
        verify([x], torch.relu, torch.relu_)
    with fails("wrote to parameter 'weight'"):
        verify([x], model, lambda x: (model(x), model.weight.data.zero_())[0])
    assert torch.equal(x, before)
    assert model.weight.tolist() == [1] * 4


def test_a_write_to_a_tensor_that_a_function_closes_over():
    cache = torch.zeros(8)
    with fails("of the model after the call"):
        verify([torch.ones(8)], lambda x: cache.add_(x).sum() * 0, lambda x: cache.sub_(x).sum() * 0)
    assert cache.tolist() == [1] * 8


def test_gradients():
    model, x = models.transformer()
    x.requires_grad_()
    verify([x], model, in_double(model), with_backward=True)
    wrong = torch.compile(model, backend=models.wrong_silu_backward)
    verify([x], model, wrong)
    with fails(r"the gradient of input\[0\]"):
        verify([x], model, wrong, with_backward=True)
    with fails("the gradient of weight"):
        verify([x.detach()], lambda x: model(x), wrong, with_backward=True)
    with fails("no gradient of"):
        verify([x], model, lambda x: model(x).detach(), with_backward=True)
    assert x.grad is None


def test_gradients_that_cannot_be_compared_are_not_passed():
    model, x = models.transformer()
    with pytest.raises(compmode.UncheckedError, match="weights of its own"):
        verify([x], model, Narrow(model, torch.float32), with_backward=True)
    with pytest.raises(compmode.UncheckedError, match="no gradient was checked"):
        verify([x], torch.sin, torch.sin, with_backward=True)


def test_dropout():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.randn(16, 8)
    torch.manual_seed(1)
    model(x)
    after_one_call = torch.get_rng_state()
    torch.manual_seed(1)
    verify([x], model, lambda x: model(x.double().float()) * 3 / 3)
    assert torch.equal(torch.get_rng_state(), after_one_call)
    with fails():
        verify([x], model, lambda x: model(x) * 1.01)
    with pytest.raises(compmode.UncheckedError, match=r"eval\(\)"):
        verify([x], model, lambda x: (torch.rand(1), model(x))[1])


def test_a_numpy_model_gets_a_plain_bound_and_a_warning(logged):
    x = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32)
    verify([x], lambda x: x @ x.T, lambda x: (x.astype(float) @ x.T).astype(np.float32))
    assert "half of the significant bits" in logged[0]
    with fails("plain bound"):
        verify([x], lambda x: x @ x.T, lambda x: x @ x.T * np.float32(1.001))


LAYERS = {
    "lstm": lambda: (nn.LSTM(16, 16), (6, 2, 16)),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), (2, 6, 16)),
    "conv": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        (2, 2, 10, 10),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_common_layers_get_a_full_verdict(name, mode, logged):
    layer, shape = LAYERS[name]()
    layer, x = layer.eval(), torch.randn(shape)
    twin = copy.deepcopy(layer).double()

    def compiled(x, factor=1.0):
        return torch.utils._pytree.tree_map(lambda y: y.float() * factor, twin(x.double()))

    with mode():
        verify([x], layer, compiled)
        with fails("beyond rounding"):
            verify([x], layer, lambda x: compiled(x, 1.001))
    assert not logged


def test_complex_values_bit_casts_and_shapes_that_depend_on_values(logged):
    def model(x):
        turned = torch.view_as_real(torch.view_as_complex(x.view(-1, 2)).conj() * 1j)
        return turned.exp(), x[x > 0.1].sum(), (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32).sqrt()

    x = torch.randn(64)
    verify([x], model, lambda x: [y * 3 / 3 for y in model(x)])
    assert not logged


def test_a_choice_that_rounding_can_change_is_no_alarm_and_no_pass():
    def routed(x):
        rows = (x[:, 0] * x[:, 1] > 1).nonzero()[:, 0]
        return x.index_add(0, rows, x[rows])

    x = torch.randn(32, 8)
    x[0, :2] = 1.0001
    with pytest.raises(compmode.UncheckedError, match="which elements the model picks"):
        verify([x], routed, lambda x: routed(x.half()).float())
    with fails():
        verify([x], routed, lambda x: routed(x.half()).float() * 1.05)


def test_a_model_on_a_device():
    model, x = models.transformer()
    on_device = copy.deepcopy(model).to("sim")
    verify([x], model, lambda x: on_device(x.to("sim")))
    verify([x.to("sim")], on_device, lambda x: model(x.cpu()))
    with compmode.sim.fault("tail_tile"), fails():
        wide = nn.Linear(32, 40)
        verify([x], wide, lambda x: copy.deepcopy(wide).to("sim")(x.to("sim")))


def test_hugging_face_model_with_its_cache(logged):
    transformers = needs("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).bfloat16()
    ids = torch.randint(64, (2, 8))
    compiled = torch.compile(model, backend=models.decomposing)
    own, _ = verify({"input_ids": ids, "labels": ids}, model, compiled, with_backward=True)

    assert own.logits.shape == (2, 8, 64)

    def wrong_cache(**inputs):
        output = model(**inputs)
        output[name].layers[0].keys *= 1.05
        return output

    with torch.no_grad():
        name, cache = list(model(ids).items())[1]
        with fails(r"output\['\w+'\].layers\[0\].keys"):
            verify({"input_ids": ids[:, :1], name: cache}, model, wrong_cache)
    assert cache.get_seq_length() == 9
    assert not logged


def test_it_is_exempt_from_the_guard():
    model, x = models.transformer()
    with compmode.comparison_mode(devices="cpu") as run:
        verify([x], model, torch.compile(model, backend=models.decomposing))
        with fails():
            verify([x], model, torch.compile(model, backend=models.wrong_silu))
    assert not run.mismatches
    with compmode.fast_dispatch(), fails():
        verify([x], torch.sin, torch.cos)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: verify(torch.sin, torch.sin, [torch.ones(1)]), "takes the inputs, the framework model"),
        (lambda: verify(None, torch.sin, torch.sin), "inputs must be"),
        (lambda: verify([], torch.sin, torch.sin, True), "must be a VerifyConfig"),
        (lambda: VerifyConfig(precision="bf61"), "unknown precision"),
        (lambda: VerifyConfig(verify_values="no"), "True or False"),
        (lambda: VerifyConfig(value_checker=0.99), "a checker is"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(compmode.ConfigError, match=message):
        call()


def test_nothing_to_compare_is_no_pass():
    with pytest.raises(compmode.UncheckedError, match="nothing was checked"):
        verify([torch.ones(1)], lambda x: None, lambda x: None)
    with pytest.raises(compmode.UncheckedError, match="cannot be compared"):
        verify([torch.ones(1)], lambda x: (x, object()), lambda x: (x, object()))


def test_the_wording_of_a_reason_decides_nothing(monkeypatch):
    def refuse(*_):
        raise NoVerdict("")

    monkeypatch.setattr(tape.Player, "play", refuse)
    with pytest.raises(compmode.MismatchError, match="plain bound"):
        verify([torch.randn(8)], torch.sin, torch.cos)
