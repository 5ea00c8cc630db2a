"""What crosses the bus, counted inside the simulator."""

import contextlib
from unittest import mock

import torch
import transformers

from benchmarks.speed.measures import passing
from benchmarks.speed.models import training_step
from compmode.sim import dispatch, memory
from compmode.sim.ops import tensors_in

_PROMPT, _TOKENS = 16, 32
_WARM_UP = 72  # steps, so that every kind of call is past its early checks on the CPU


@contextlib.contextmanager
def downloads():
    """Gives a list of the bytes of each. On a real accelerator, each is also a wait."""
    sizes, run = [], dispatch.run

    def counted(info, args, kwargs):
        result = run(info, args, kwargs)
        if any(map(memory.on_device, tensors_in(list(args)))):
            is_number = isinstance(result, int | float)
            sizes.extend([8] if is_number else [x.nbytes for x in tensors_in(result) if x.is_cpu])
        return result

    with mock.patch.object(dispatch, "run", counted):
        yield sizes


def _llama(width, layers):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return transformers.LlamaForCausalLM(config).eval().to("sim")


def _decoding(model):
    tokens, cache = torch.randint(8000, (1, _PROMPT)).to("sim"), None

    @torch.no_grad()
    def step():
        nonlocal tokens, cache
        output = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values

    return step


def _steady(step, warm_up, steps, **options):
    """The bytes of a step, and the waits of a call."""
    with passing(**options) as run:
        for _ in range(warm_up):
            step()
        earlier = run.checked
        with downloads() as sizes:
            for _ in range(steps):
                step()
        return sum(sizes) / steps, len(sizes) / (run.checked - earlier)


def decode():
    model = _llama(1024, 2)
    each, _ = _steady(_decoding(model), 8, _TOKENS)
    weights = sum(weight.nbytes for weight in model.parameters())
    measured = f"{each / 1e6:.1f} MB, {each / weights:.3f} times the {weights / 1e6:.0f} MB of weights"
    case = f"copied from `sim` for each decoded token, the mean of {_TOKENS} after 8"
    yield case, measured, "0.1 times", each <= weights / 10


def golden_device():
    model, tokens = _llama(128, 1).bfloat16(), torch.randint(1000, (1, 64)).to("sim")
    with mock.patch.object(model, "train", return_value=model):  # transformers' own refuses this device type
        training = training_step(model, lambda own: own(tokens, labels=tokens).loss)
    works = {
        "prefill": lambda: torch.no_grad()(lambda: model(tokens)),
        "decode": lambda: _decoding(model),
        "training": lambda: training,
    }
    for name, work in works.items():
        host_bytes, host_waits = _steady(work(), 3, 4)
        sent, waits = _steady(work(), _WARM_UP, 4, golden_device="sim")
        measured = f"{sent / host_bytes:.2%} of {host_bytes / 1e6:.2g} MB a step"
        measured += f"; {waits:.2f} waits for each op, against {host_waits:.1f}"
        yield f'`golden_device="sim"`, a Llama layer: {name}', measured, "2%", sent <= host_bytes / 50
