"""Results that PyTorch leaves undefined, or to each backend."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compmode.core import tensors
from compmode.ops.ambiguity import Named, Outputs, Resolved, Rule


def _cast(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
    """A float that the integer type cannot hold may become anything."""
    source, result = named["src" if "src" in named else "self"], actual[0]
    if not source.is_floating_point() or tensors.is_inexact(result.dtype) or result.dtype == torch.bool:
        return {}
    limits, values = torch.iinfo(result.dtype), source.double()
    defined = (values.trunc() >= float(limits.min)) & (values < float(limits.max) + 1)
    return {} if bool(defined.all()) else {0: torch.where(defined, golden[0], result)}


def _uninitialised(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
    return {0: actual[0]}


def _is_training(named: Named) -> bool:
    return bool(named.get("training", "running_mean" in named))


def _running_statistics(named: Named) -> Sequence[str]:
    return ("running_mean", "running_var") if _is_training(named) else ()


def _saved_statistics(named: Named) -> Sequence[int]:
    """Outside training, backends return nothing or the running statistics. A fourth output is scratch."""
    return (3,) if _is_training(named) else (1, 2, 3)


def _not_asked_for(named: Named) -> Sequence[int]:
    """Backends give these in full, empty, or as None."""
    return [place for place, flag in ((1, "return_inverse"), (2, "return_counts")) if not named.get(flag)]


def _masked_logsumexp(named: Named, actual: Outputs, golden: Outputs) -> Resolved:
    """Backends disagree on the logsumexp of a row whose keys are all masked."""
    if actual[1] is None or golden[1] is None:
        return {}
    unattended = (golden[0] == 0).all(-1).reshape(golden[1].shape) & ((golden[1] == 0) | golden[1].isinf())
    return {1: torch.where(unattended, actual[1].to(golden[1].dtype), golden[1])} if unattended.any() else {}


ATTENTION = Rule(resolve=_masked_logsumexp)

RULES = {
    **dict.fromkeys(("_to_copy", "copy"), Rule(resolve=_cast)),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty"), Rule(resolve=_uninitialised)),
    **dict.fromkeys(
        (
            "native_batch_norm",
            "_native_batch_norm_legit",
            "_batch_norm_with_update",
            "cudnn_batch_norm",
            "miopen_batch_norm",
        ),
        Rule(private=_saved_statistics, also_writes=_running_statistics),
    ),
    **dict.fromkeys(
        ("_native_batch_norm_legit_no_training", "_batch_norm_no_update"),
        Rule(private=lambda named: (1, 2, 3)),
    ),
    "batch_norm_update_stats": Rule(also_writes=_running_statistics),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), Rule(private=lambda named: (1, 2, 3))),
    **dict.fromkeys(("log_sigmoid_forward", "_ctc_loss"), Rule(private=lambda named: (1,))),
    # The total weight is only needed, and only defined, for a reduced loss.
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss2d_forward"),
        Rule(private=lambda named: () if named["reduction"] else (1,)),
    ),
    **dict.fromkeys(
        ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
        Rule(private=_not_asked_for),
    ),
    "fsdp::all_gather_copy_in": Rule(also_writes=lambda named: ("all_gather_output",)),
    "mkldnn_rnn_layer_backward": Rule(scratch=("workspace",)),
    "mkldnn_rnn_layer": Rule(private=lambda named: (3,)),
}
