"""A training job against another way to run it: accumulated, checkpointed, with a scaled loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import generation
from tests.modules.runs import compared

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class Net(nn.Module):
    def __init__(self, middle, **checkpointing):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(8, 16), middle, nn.SiLU()), nn.Linear(16, 4)
        self.checkpointing = checkpointing

    def forward(self, x):
        return self.head(
            checkpoint(self.body, x, **self.checkpointing) if self.checkpointing else self.body(x)
        )


def train(model=None, parts=1, weight=None, afterwards=1.0, steps=2, shuffles=False, updates=True):
    model, loss = model or Net(nn.LayerNorm(16)), nn.MSELoss()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.randn(steps, 12, 8):
        for part in (batch.flip(0) if shuffles else batch).chunk(parts):
            (loss(model(part), part[:, :4]) * (weight or 1 / parts)).backward()
        for each in model.parameters() if afterwards != 1 else ():
            each.grad *= afterwards
        if updates:
            optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "changes",
    [
        {"parts": 3},
        {"parts": 2, "shuffles": True},
        {"parts": 3, "weight": 1, "afterwards": 1 / 3},
        {"weight": 1024, "afterwards": 1 / 1024},
    ],
)
def test_right_accumulation_and_loss_scaling_agree(changes):
    status, said = compared(train, lambda: train(**changes))
    assert status == 0, said


@pytest.mark.parametrize(
    ("changes", "place", "cause"),
    [
        ({"parts": 3, "weight": 1}, "the loss, or other code outside the model", "in B it is 3 times"),
        (
            {"parts": 3, "afterwards": 1 / 3},
            "body.0 (backward, step 0): the gradient of weights of body.0, as the optimizer",
            "0.333 times",
        ),
    ],
)
def test_a_wrong_weight_is_named_where_it_comes_in(changes, place, cause):
    status, said = compared(train, lambda: train(**changes))
    assert (status, f"first beyond rounding in {place}" in said, cause in said) == (1, True, True), said


@pytest.mark.parametrize("weight", [None, 1])
def test_with_no_optimizer_the_gradients_of_micro_batches_are_added(weight):
    status, said = compared(
        lambda: train(updates=False), lambda: train(parts=3, weight=weight, updates=False)
    )
    assert status == bool(weight), said


@pytest.mark.parametrize(("afterwards", "status"), [(1.0, 2), (2.0, 1)])
def test_past_the_budget_the_optimizers_gradients_are_still_compared(afterwards, status):
    found, said = compared(train, lambda: train(parts=3, afterwards=afterwards), report_budget=1)
    assert (found, "no activation was compared" in said) == (status, True), said


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_a_mean_of_means_over_sequences_of_other_lengths_is_the_fault_of_the_loss(counts_tokens):
    def step(is_whole):
        model, prompts = generation.built("llama")
        optimizer, total = torch.optim.SGD(model.parameters(), 0.1), sum(len(each) - 1 for each in prompts)
        for some in [prompts] if is_whole else [[each] for each in prompts]:
            ids = nn.utils.rnn.pad_sequence(some, batch_first=True)
            logits = model(ids, attention_mask=ids > 0).logits[:, :-1]
            loss = F.cross_entropy(logits.mT, ids[:, 1:], ignore_index=0, reduction="sum")
            (loss / (total if is_whole or counts_tokens else 3 * (ids.shape[1] - 1))).backward()
        optimizer.step()

    status, said = compared(lambda: step(True), lambda: step(False))
    assert status == (not counts_tokens), said
    assert ("first beyond rounding in the loss" in said) != counts_tokens


@pytest.mark.parametrize(
    ("middle", "checkpointing", "says"),
    [
        (nn.Dropout, {"use_reentrant": False}, None),
        (nn.Dropout, {"use_reentrant": False, "preserve_rng_state": False}, "in body.2 (backward, step 0)"),
        (
            nn.Tanh,
            {"use_reentrant": True},
            "the gradient of weight of body.0, as the optimizer gets it, is lost in B",
        ),
        (lambda: nn.BatchNorm1d(16), {"use_reentrant": False}, "buffers of body.1, as the step leaves them"),
    ],
)
def test_checkpointing(middle, checkpointing, says):
    status, said = compared(
        lambda: train(Net(middle()), steps=1), lambda: train(Net(middle(), **checkpointing), steps=1)
    )
    assert status == bool(says), said
    assert (says or "have the same bits") in said
    assert "gradients agree" not in said


def test_a_lost_gradient_needs_no_optimizer():
    status, said = compared(
        lambda: train(Net(nn.Tanh()), updates=False),
        lambda: train(Net(nn.Tanh(), use_reentrant=True), updates=False),
    )
    assert (status, "the gradient of weight of body.0 is lost in B" in said) == (1, True), said


@pytest.mark.parametrize(("mode", "status"), [(torch.no_grad, 0), (torch.enable_grad, 2)])
def test_a_run_with_no_backward_is_whole_only_if_it_asked_for_none(mode, status):
    model, x = Net(nn.Tanh()), torch.randn(4, 8)
    found, said = compared(lambda: model(x).sum().backward(), mode()(lambda: model(x)))
    assert (found, "only A has a backward pass" in said) == (status, True), said
