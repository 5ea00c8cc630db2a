"""Brings the shadows up to date at the end of a call."""

from __future__ import annotations

from compmode import tensors
from compmode.engine import history, stand_ins
from compmode.engine.evaluation import Evaluation
from compmode.engine.global_level import Outcome
from compmode.engine.history import History
from compmode.engine.shadows import Shadows


def store(
    shadows: Shadows,
    evaluation: Evaluation,
    outcomes: dict[int, Outcome],
    past: History,
    name: str,
    damage: History | None,
) -> None:
    """`damage` is the history to give the inputs, if the call has spoilt them."""
    inputs = evaluation.inputs
    for operand in inputs.operands:
        if operand.repacked and operand.value.adapter is not None:
            stand_ins.remember(operand.value.device, operand.value)
        if operand.consumed or operand.repacked or damage is not None:
            shadows.forget(operand.value.device, damage or history.CLEAN)
    kept = {place: outcome.shadow for place, outcome in outcomes.items() if outcome.shadow is not None}
    if len(outcomes) > 1 and any(operand.written for operand in inputs.operands):
        # A golden may be a view of an input's shadow, which storing an earlier output would overwrite.
        kept = {place: tensors.lazy_copy(shadow) for place, shadow in kept.items()}
    for place, output in enumerate(evaluation.outputs):
        outcome = outcomes.get(place) or Outcome(None, past.reseeded())
        if output.value is None:
            shadows.forget(output.device, outcome.history)
        elif output.value.adapter is not None:
            # PyTorch counts a dispatched op's write only after the op returns.
            pending = (
                evaluation.call.dispatched and output.operand is not None and not output.device.is_inference()
            )
            shadows.store(output.value, kept.get(place), outcome.history, name, int(pending))
        if outcome.reseeded:
            shadows.count_reseed(outcome.reseeded)
