"""A graph's outputs share the memory that eager's do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compmode
from compmode import checked_backend


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def caught_by(model, backend, *inputs):
    """Which of `checked_backend`, `verify` and `minimize` object."""
    with compmode.comparison_mode() as run:
        torch.compile(model, backend=checked_backend(backend))(*map(torch.clone, inputs))
    found = compmode.minimize(model, inputs, backend)
    assert (run.unchecked, found.unchecked, found.crashes) == ([], {}, [])
    assert all(culprit.causes == ("alias",) for culprit in run.culprits)
    try:
        compmode.verify(list(map(torch.clone, inputs)), model, torch.compile(model, backend=backend))
    except compmode.MismatchError:
        return bool(run.culprits), True, bool(found.groups)
    return bool(run.culprits), False, bool(found.groups)


def changing_outputs(change):
    return lambda graph, examples: lambda *args: change(graph(*args), args)


def reusing(outputs, args):
    """Any tensor with the same values will do."""
    return [next(x for x in (*args, *outputs) if torch.equal(x, y)) for y in outputs]


def copying(outputs, args):
    return [y.clone() for y in outputs]


def in_one_buffer(outputs, args):
    return torch.stack(outputs, -1).unbind(-1)


def with_its_row(x):
    hidden = x.sin()
    return hidden, hidden[1]


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (lambda x: x.clone(), reusing),
        (lambda x: (x.sin(), x.sin()), reusing),
        (lambda x: x.clone(), lambda outputs, args: [torch.from_numpy(args[0].numpy())]),
        (lambda x: x.t(), copying),
        (with_its_row, copying),
        (lambda x: x[1], lambda outputs, args: [args[0][0]]),
    ],
)
def test_wrong_aliases(model, change):
    equal_rows = torch.randn(4).repeat(4, 1)
    assert caught_by(model, changing_outputs(change), equal_rows) == (True, True, True)


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        (lambda x: (x.sin(), x.cos()), changing_outputs(in_one_buffer)),
        (lambda x: x.sin().chunk(2, 1), changing_outputs(copying)),
        (lambda x: x.t().sin().t().cos().view(4, 4), changing_outputs(copying)),
        (lambda x: x.clone().sin(), changing_outputs(reusing)),
        (lambda x: (x.t(), x[1], x.expand(2, 4, 4), x.detach().view(torch.int32)), "aot_eager"),
        (lambda x: (x.mul_(2)[0], *with_its_row(x)), "aot_eager"),
        (lambda x: F.dropout(x, training=False).flatten(), "aot_eager"),
    ],
)
def test_what_no_write_could_show_is_no_alarm(model, backend):
    assert caught_by(model, backend, torch.randn(4, 4)) == (False, False, False)


def test_inputs_that_overlap_in_two_dtypes():
    x = torch.randn(4, 4)
    compiled = torch.compile(lambda x, bits: (x.t(), bits + 1), backend=checked_backend("eager"))
    with compmode.comparison_mode() as run:
        compiled(x, x.view(torch.int32))
    assert run.ok


def scattered(weight, rows):
    new = weight.slice_scatter(rows, 0, 0, 2)
    weight.copy_(new)
    return new


def part_of_a_cat(weight, rows):
    part = weight.sin()
    return part, torch.cat([part, rows.cos()])


@pytest.mark.parametrize("model", [scattered, part_of_a_cat])
def test_inductor_is_blamed_just_if_a_write_shows_it(model):
    def after_a_write(model):
        first = weight.clone()
        outputs = model(first, rows)
        outputs[0].zero_()
        return [bool(x.all()) for x in (first, *outputs)]

    weight, rows = torch.randn(8, 64), torch.randn(2, 64)
    is_wrong = after_a_write(torch.compile(model)) != after_a_write(model)
    assert caught_by(model, "inductor", weight, rows) == (is_wrong,) * 3


def test_verify_lets_another_runtime_copy_but_not_hand_out_a_weight():
    layer, x = nn.Linear(4, 4), torch.randn(4, 4)
    compmode.verify([x], torch.t, lambda x: x.numpy().T.copy())
    with pytest.raises(compmode.MismatchError, match="shares memory with"):
        compmode.verify([x], lambda x: layer.bias.clone(), lambda x: layer.bias)
