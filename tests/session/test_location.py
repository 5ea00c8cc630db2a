"""A module that several others share is named by the path through which it was called."""

import pytest
import torch
from torch import nn

import compmode
from compmode import sim


class Layer(nn.Module):
    def __init__(self, held=None, unheld=None):
        super().__init__()
        self.held, self.unheld = held, [unheld]

    def forward(self, x):
        return (self.held or self.unheld[0])(x)


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        shared = nn.Tanh()
        if how == "held by the model":
            self.tanh = shared
        layers = [Layer(shared) if how.startswith("held by each") else Layer(unheld=shared) for _ in range(3)]
        self.layers = nn.ModuleList(layers[:1] * 3 if how.endswith("one layer") else layers)
        layers[0].model = self  # a circle

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize(
    ("how", "path"),
    [
        ("held by each", "layers.2.held"),
        ("held by each of one layer", "layers.2.held"),
        ("held by none", "layers.2.<Tanh>"),
        ("held by the model", "tanh"),
    ],
)
@pytest.mark.parametrize("op", ["tanh", "tanh_backward"])
def test_a_shared_module(how, path, op):
    model, x = Model(how), torch.randn(4, 8).to("sim").requires_grad_()
    in_last_layer = (2, 5) if op == "tanh" else (0, 3)
    with sim.fault("scale", op, calls=in_last_layer), compmode.comparison_mode(include="layers.2") as run:
        for _ in range(2):
            model(x).sum().backward()
    assert [culprit.module for culprit in run.culprits] == [path] * 2
    assert run.checked == 4
