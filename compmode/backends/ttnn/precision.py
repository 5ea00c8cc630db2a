"""The arithmetic that a healthy Tenstorrent device may use for a call. docs/ttnn.md lists the assumptions."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import torch
import ttnn

from compmode.backends.profiles import TENSTORRENT
from compmode.backends.ttnn.adapter import format_of, leaves_in, ttnn_tensors_in
from compmode.backends.ttnn.invocation import Invocation
from compmode.core import formats
from compmode.core.formats import Format
from compmode.judge.case import Arithmetic


def _with_bits(name: str, bits: int) -> Format:
    return dataclasses.replace(formats.BFLOAT16, name=name, bits=bits)


# The multipliers take 5 bits of one operand and 7 of the other; each further pass takes more of them.
_FIDELITIES = {
    "LoFi": (_with_bits("LoFi", 5), 1),
    "HiFi2": (_with_bits("HiFi2", 7), 2),
    "HiFi3": (_with_bits("HiFi3", 10), 3),
    "HiFi4": (_with_bits("HiFi4", 10), 4),
}
_TERMS_PER_PASS = 16
_APPROXIMATE = _with_bits("approximate math", 5)  # TT-NN allows its own fast exp 5%
_BFLOAT8 = formats.named("bfloat8_b")
_DEFAULT_CONFIGS = {
    "rms_norm": "rmsnorm_default_compute_config",
    "layer_norm": "layernorm_default_compute_config",
}

_CASTS = frozenset(("from_torch", "as_tensor", "to_dtype", "typecast"))
_CONVERSIONS = _CASTS | {"to_torch", "to_layout", "to_device", "from_device", "clone", "copy", "embedding"}
_MATMUL = re.compile(r"matmul|linear|addmm|bmm")
_CONVOLUTION = re.compile(r"^conv(\dd|_transpose)")
_ATTENTION = re.compile(r"dot_product_attention|latent_attention|mla|sdpa")
# For these ops the fast mode only picks the matrix unit over the vector unit.
_FAST_ON_MATRIX_UNIT = re.compile(r"^(add|subtract|rsub|multiply|sum|mean|max|min|std|var)_?$")
_FAST_BY_TABLE = re.compile(r"gelu|geglu|tanh$|^erfc?$|^sigmoid|^mish$")


def table_approximation(invocation: Invocation) -> str | None:
    """The argument, if any, that asks for a function to be read from a coarse table."""
    if invocation.given.get("fast_and_approximate_mode") and _FAST_BY_TABLE.search(invocation.short_name):
        return "fast_and_approximate_mode"
    for name in ("variant", "mode"):
        if getattr(invocation.given.get(name), "name", "") in ("FastLut", "FastApproximate"):
            return name
    tables = (name for name, is_fast in _fused(invocation) if is_fast and _FAST_BY_TABLE.search(name))
    return next((f"its fused {name}" for name in tables), None)


def _fused(invocation: Invocation) -> list[tuple[str, bool]]:
    """The name of each fused function, and whether it is asked to be fast. That is its last parameter."""
    given = invocation.given
    listed = [value for name, value in given.items() if "activation" in name or name == "ops_chain"]
    listed.append(getattr(given.get("program_config"), "fused_activation", None))
    listed.append(getattr(given.get("conv_config"), "activation", None))
    found = []
    for function in leaves_in(listed):
        if isinstance(function, str):
            found.append((function.removesuffix("_approx"), function.endswith("_approx")))
        elif hasattr(function, "op_type"):
            name, parameters = function.op_type.name.lower(), list(function.params)
            flag = parameters[1:] if name == "sigmoid" else parameters  # a vector mode comes first
            has_modes = name in ("gelu", "tanh", "erf", "erfc", "sigmoid", "exp", "log", "sqrt", "rsqrt")
            found.append((name, has_modes and flag[-1:] == [1]))
    return found


def arithmetic_of(invocation: Invocation, packed_weights: Format | None, implied: Format) -> Arithmetic:
    """`implied` is the narrowest format among the call's tensors."""
    name = invocation.short_name
    if implied is formats.EXACT:
        return Arithmetic(implied)
    made = [format for format in map(_format, invocation.made) if format.bits and not format.storage_only]
    # Inputs are unpacked without loss, so a narrow one counts only where steps may be stored in its format.
    is_product = bool(_MATMUL.search(name) or _CONVOLUTION.search(name))
    format = formats.narrowest(made) if made and (is_product or name in _CONVERSIONS) else implied
    if format.bits < _BFLOAT8.bits and format not in made:
        format = _BFLOAT8
    if name in _CONVERSIONS:
        return Arithmetic(format)
    if _is_approximate(invocation):
        format = formats.narrowest((format, _APPROXIMATE))
    if not invocation.has_parameter("compute_kernel_config", "compute_config"):
        on_matrix_unit = invocation.given.get("fast_and_approximate_mode")
        return Arithmetic(formats.narrowest((format, formats.TF32)) if on_matrix_unit else format)

    config = invocation.get("compute_kernel_config", "compute_config") or _default_config(invocation)
    products, passes = _FIDELITIES[_fidelity(invocation, config)]
    wide_sums = implied is formats.FLOAT32 if config is None else config.fp32_dest_acc_en
    format = formats.narrowest((format, formats.TF32 if wide_sums else formats.BFLOAT16))
    if not is_product:
        format = formats.narrowest((format, products))
    every = 0 if wide_sums or format.bits < _BFLOAT8.bits else _TERMS_PER_PASS // passes
    # The golden packs the weights itself, but a grouped convolution's blocks lie otherwise.
    if packed_weights is not None and packed_weights.block and invocation.get("groups") == 1:
        packed_weights = _BFLOAT8
    convolution = formats.narrowest((products, packed_weights or products))
    traits = TENSTORRENT.traits if every else ()
    return Arithmetic(
        format, rounds_sums_every=every, matmul=products, convolution=convolution, traits=traits
    )


def _default_config(invocation: Invocation) -> Any:
    """The compute config that an op uses when it is given none, where TT-NN publishes that.

    The approximate mode of a norm only picks a 10-bit reciprocal square root, which HiFi4's bits cover.
    """
    default = getattr(ttnn, _DEFAULT_CONFIGS.get(invocation.short_name, ""), None)
    if default is None:
        return None
    devices = (tensor.device() for tensor in ttnn_tensors_in((invocation.args, invocation.kwargs)))
    device = next(filter(None, devices), None)
    return default(ttnn.device.Arch.WORMHOLE_B0 if device is None else device.arch())


def _format(dtype: Any) -> Format:
    return formats.of_dtype(dtype) if isinstance(dtype, torch.dtype) else format_of(dtype)


def _is_approximate(invocation: Invocation) -> bool:
    name, given = invocation.short_name, invocation.given
    if given.get("fast_and_approximate_mode") and not _FAST_ON_MATRIX_UNIT.search(name):
        return True
    if getattr(given.get("mode"), "name", "") == "AccurateWithFastExp":
        return True
    if _ATTENTION.search(name):
        return getattr(given.get("program_config"), "exp_approx_mode", None) is not False
    if "softmax" in name and invocation.has_parameter("compute_kernel_config"):
        return bool(getattr(given.get("compute_kernel_config"), "math_approx_mode", True))
    return any(is_fast for _, is_fast in _fused(invocation))


def _fidelity(invocation: Invocation, config: Any) -> str:
    if config is not None:
        return str(config.math_fidelity.name) if config.math_fidelity.name in _FIDELITIES else "LoFi"
    if _ATTENTION.search(invocation.short_name):
        return "HiFi2"
    if not _MATMUL.search(invocation.short_name):
        return "HiFi4"
    operands = [
        format_of(tensor.dtype) for tensor in ttnn_tensors_in((invocation.args, invocation.kwargs))[:2]
    ]
    if all(format is formats.FLOAT32 for format in operands):
        return "HiFi3"
    is_tuned = invocation.get("program_config", "core_grid") is not None
    return "LoFi" if is_tuned or all(format.block for format in operands) else "HiFi2"


def wrong_dtype(invocation: Invocation, *_: Any) -> tuple[int, str, torch.dtype] | None:
    """An output that is narrower than it should be would be judged too kindly."""
    made = invocation.made[0] if invocation.made else None
    if not isinstance(made, ttnn.DataType):
        return None
    asked = invocation.get("output_dtype", "dtype") or getattr(invocation.get("spec"), "dtype", None)
    bits, stored = format_of(made).bits, f"TT-NN stores it as {made.name.lower()}"
    if isinstance(asked, ttnn.DataType):
        due = format_of(asked).bits
        wrong = made != asked if invocation.short_name in _CASTS else bits < due or (bits > 0 and not due)
        why = f"{stored} and {asked.name.lower()} was asked for"
    else:
        given = [tensor.dtype for tensor in ttnn_tensors_in((invocation.args, invocation.kwargs))]
        floats = [dtype for dtype in given if format_of(dtype).bits]
        asked = min(floats, key=lambda dtype: format_of(dtype).bits, default=made)
        wrong = 0 < bits < format_of(asked).bits and invocation.short_name != "unary_chain"
        why = f"{stored} and no input is narrower than {asked.name.lower()}"
    return (0, why, ttnn.ttnn_dtype_to_torch_dtype(asked)) if wrong else None
