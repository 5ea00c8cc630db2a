"""What every stress case is held to: the same results as a plain run, and nothing left behind."""

import random
import sys
import warnings

import numpy as np
import torch
from torch import _C
from torch.nn.modules import module
from torch.optim import optimizer

import compmode
from compmode.capture import damage
from compmode.compat import dispatch
from compmode.core import tensors
from compmode.session import state

REPEATS = 4  # the short way starts with the second like call, and widened weights are kept from the third


def thread_state():
    return {
        "modes": [_C._get_dispatch_stack_at(place) for place in range(_C._len_torch_dispatch_stack())],
        "function modes": [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())],
        "keys": (
            _C._dispatch_tls_local_include_set().raw_repr(),
            _C._dispatch_tls_local_exclude_set().raw_repr(),
        ),
        "autograd": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "flags": (dispatch.thread.inside_op, state.thread.in_handler, damage.thread.inner_writes),
        "sessions": list(state.thread.sessions),
    }


def process_state():
    hooks = (
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        optimizer._global_optimizer_pre_hooks,
        optimizer._global_optimizer_post_hooks,
    )
    return {
        **thread_state(),
        "live": list(state.live),
        "hooks": [list(table) for table in hooks],
        "patches": (dict(vars(torch.Tensor)), torch.utils.dlpack.to_dlpack),
        "finders": list(sys.meta_path),
        "warnings": list(warnings.filters),
        "profile": sys.getprofile(),
        "in a mode": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
    }


def seed():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def next_draws():
    return torch.rand(2).tolist(), torch.rand(2, device="sim").tolist(), np.random.rand(), random.random()


def frozen(value):
    """A value that equals another only if their bits do."""
    if isinstance(value, list | tuple):
        return [frozen(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if not isinstance(value, torch.Tensor):
        return value
    form = type(value), value.dtype, value.layout, value.device, value.requires_grad
    if value.is_nested:
        return form, frozen(value.unbind())
    if value.is_meta:
        return form, value.shape
    if value.is_quantized:
        return form, frozen(value.dequantize())
    if value.layout != torch.strided:
        return form, frozen(value.detach().to_dense())
    host = value.detach().cpu().resolve_conj().resolve_neg()
    host = getattr(host, "a", host)
    return form, value.shape, value.stride(), tensors.bits(host.as_subclass(torch.Tensor)).tolist()


def like_a_plain_run(program, **options):
    """Runs the program several times with the mode off and on, and returns the run."""
    seed()
    plain = [program() for _ in range(REPEATS)]
    expected = frozen(plain), next_draws()
    before = process_state()
    seed()
    with compmode.comparison_mode(**options) as run:
        checked = [program() for _ in range(REPEATS)]
    assert (frozen(checked), next_draws()) == expected
    assert process_state() == before
    return run


def reasons(run):
    return " | ".join(f"{record.op}: {record.reason}" for record in run.unchecked)
