"""What crosses the bus, counted inside the simulator."""

from unittest import mock

import torch
import transformers

from benchmarks.speed.measures import passing
from compmode.sim import dispatch, memory
from compmode.sim.ops import tensors_in

_PROMPT, _WARM_UP, _TOKENS = 16, 8, 32


def decode():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=2, num_key_value_heads=4
    )
    model = transformers.LlamaForCausalLM(config).eval().to("sim")
    tokens, cache = torch.randint(8000, (1, _PROMPT)).to("sim"), None
    copied, run = [], dispatch.run

    def counted(info, args, kwargs):
        result = run(info, args, kwargs)
        if any(map(memory.on_device, tensors_in(list(args)))):
            is_number = isinstance(result, int | float)
            copied[-1] += 8 if is_number else sum(x.nbytes for x in tensors_in(result) if x.is_cpu)
        return result

    with torch.no_grad(), passing(), mock.patch.object(dispatch, "run", counted):
        for _ in range(_WARM_UP + _TOKENS):
            copied.append(0)
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
    each, weights = sum(copied[_WARM_UP:]) / _TOKENS, sum(weight.nbytes for weight in model.parameters())
    measured = f"{each / 1e6:.1f} MB, {each / weights:.3f} times the {weights / 1e6:.0f} MB of weights"
    case = f"copied from `sim` for each decoded token, the mean of {_TOKENS} after {_WARM_UP}"
    yield case, measured, "0.1 times", each <= weights / 10
