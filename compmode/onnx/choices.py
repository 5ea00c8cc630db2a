"""The ops with more than one right answer: random ones, an unsorted TopK, and casts that are undefined."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import torch

from compmode.checks.captured import Args, Kwargs
from compmode.core import formats
from compmode.onnx import ops
from compmode.onnx.model import Node
from compmode.ops import random_draws
from compmode.ops.ambiguity import Outputs, Resolved
from compmode.ops.families import Family
from compmode.ops.info import family_named

Resolver = Callable[[Args, Kwargs, Outputs, Outputs], Resolved]


def resolver_for(node: Node, opset: int, values: Mapping[str, Any], dtypes: list[Any]) -> Resolver | None:
    op = node.standard_op
    if op in ("RandomUniform", "RandomUniformLike"):
        bounds = {"from": node.attribute("low", 0.0), "to": node.attribute("high", 1.0)}
        return _by_rule(family_named("uniform"), lambda _: bounds)
    if op in ("RandomNormal", "RandomNormalLike"):
        moments = {"mean": node.attribute("mean", 0.0), "std": node.attribute("scale", 1.0)}
        return _by_rule(family_named("normal"), lambda _: moments)
    if op == "Bernoulli":
        return _by_rule(family_named("bernoulli"), lambda args: {"self": args[0]})
    if op == "Multinomial":
        rule = family_named("multinomial")
        return _by_rule(rule, lambda args: {"self": args[0].softmax(-1), "replacement": True})
    if op == "Dropout" and ops.draws(node, values):
        return _dropout(node, values)
    if op == "Dropout" and opset < 12 and len(node.outputs) > 1:  # its mask was undefined in inference
        return lambda args, kwargs, actual, golden: {1: actual[1]}
    if op == "TopK" and not node.attribute("sorted", 1):
        axis = node.attribute("axis", -1)
        return _by_rule(family_named("topk"), lambda args: {"self": args[0], "dim": axis, "sorted": False})
    if op in ops.CASTS and ops.is_float(values[node.proto.input[0]]) and "int" in str(dtypes[0]):
        return _cast_to_integers(dtypes[0])
    return None


def _by_rule(rule: Family, named: Callable[[Args], Mapping[str, Any]]) -> Resolver:
    resolve = rule.resolve
    assert resolve is not None
    return lambda args, _, actual, golden: resolve(dict(named(args)), actual, golden)


def _dropout(node: Node, values: Mapping[str, Any]) -> Resolver:
    ratio = values[node.proto.input[1]].item() if node.proto.input[1] else 0.5

    def resolve(args: Args, kwargs: Kwargs, actual: Outputs, golden: Outputs) -> Resolved:
        has_mask = len(actual) > 1
        kept = actual[1] if has_mask else actual[0] != 0
        visible = kept if has_mask else kept[args[0].abs() > formats.of_dtype(actual[0].dtype).tiny]
        random_draws.check_cells(random_draws.coin(1 - ratio, visible), 0, formats.FLOAT32.eps)
        return {0: args[0] * kept / (1 - ratio), **({1: kept} if has_mask else {})}

    return resolve


def _cast_to_integers(dtype: Any) -> Resolver:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]

    def resolve(args: Args, kwargs: Kwargs, actual: Outputs, golden: Outputs) -> Resolved:
        source = args[0].double().trunc()
        defined = (source >= float(limits.min)) & (source < float(limits.max + 1))
        return {} if bool(defined.all()) else {0: torch.where(defined, golden[0].long(), actual[0].long())}

    return resolve
