"""The errors for what is found wrong before the judge is asked."""

from __future__ import annotations

import dataclasses
from traceback import StackSummary

import torch

from compmode.core import tensors
from compmode.errors import VerificationError
from compmode.records import Mismatch, Stats

SUBJECT = "the compiled model"


def named(mismatch: Mismatch) -> VerificationError:
    """A message leaves out the path of a lone output, so then the subject has it."""
    is_lone = mismatch.stats.output == "output"
    return VerificationError(dataclasses.replace(mismatch, op=f"{SUBJECT}'s output") if is_lone else mismatch)


def wrong(label: str, actual: torch.Tensor | None, detail: str, kind: str = "structure") -> VerificationError:
    stats = Stats(label)
    if actual is not None:
        stats = Stats(label, tensors.dtype_name(actual.dtype), tuple(actual.shape), count=actual.numel())
    return named(Mismatch(SUBJECT, "local", kind, "", 0, 1, False, detail, "", stats, StackSummary()))


def wrong_shape(label: str, actual: torch.Tensor, expected: torch.Tensor) -> VerificationError:
    return wrong(label, actual, f"shape mismatch: the framework model's is {list(expected.shape)}")


def wrong_dtype(label: str, actual: torch.Tensor, expected: torch.Tensor) -> VerificationError:
    return wrong(
        label, actual, f"dtype mismatch: the framework model's is {tensors.dtype_name(expected.dtype)}"
    )
