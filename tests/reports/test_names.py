"""Names come from models and libraries, so none may steer a terminal, forge a line or become code."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import compmode
from compmode import sim
from compmode.repro import script
from tests import models

NAME = "a\x1b[2J\r\x9b\u202e\u2028\nforged"


def assert_inert(*texts):
    for text in map(str, texts):
        assert "forged" in text
        assert all(line.isprintable() and not line.startswith("forged") for line in text.split("\n"))


def failing(x):
    raise ValueError(NAME)


wrong = compmode.operation(golden=torch.neg, name=NAME)(lambda x: x * -1.01)
unjudged = compmode.operation(golden=failing, name=NAME)(lambda x: -x)


class Calling(nn.Module):
    def forward(self, x):
        return unjudged(wrong(x)).exp()


def test_logs_summaries_and_blame(logged):
    model = nn.Sequential()
    model.add_module(NAME, Calling())
    with compmode.comparison_mode(devices="cpu", known=("aten.exp", 0.1, NAME)) as run:
        model(torch.ones(4))
    assert len(logged) >= 3
    assert_inert(*logged, run.summary(), run.culprits[0], *compmode.blame(lambda: model(torch.ones(4))))
    assert (run.culprits[0].op, run.culprits[0].module) == (NAME, NAME)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: compmode.check(wrong, torch.neg, x),
        lambda x: compmode.check(unjudged, failing, x),
        lambda x: compmode.comparison_mode(**{NAME: 1}),
        lambda x: compmode.verify([x], lambda x: {NAME: x}, lambda x: {NAME: -x}),
        lambda x: compmode.verify([x], torch.sin, torch.cos, compmode.VerifyConfig(value_checker=failing)),
    ],
)
def test_errors(call):
    with pytest.raises(compmode.CompmodeError) as caught:
        call(torch.ones(4))
    assert all(line.isprintable() and not line.startswith("forged") for line in str(caught.value).split("\n"))


def test_a_minimized_crash():
    def backend(graph, examples):
        failing(graph)

    backend.__name__ = NAME
    assert_inert(compmode.minimize(lambda x: x.sin(), [torch.ones(4)], backend))


def test_no_name_sets_the_encoding_of_a_reproducer(tmp_path):
    name = "coding:utf-7 +AAo-raise SystemExit +ACM-"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(40, 40, device="sim"))
    with compmode.comparison_mode(report=tmp_path) as run, sim.fault("scale"):
        model(torch.randn(40, 40, device="sim"))
    found = compmode.minimize(lambda x: nn.functional.silu(x), [torch.ones(4)], models.wrong_silu)
    for path in (Path(run.culprits[0].reproducer), *found.save(tmp_path)):
        assert path.read_text().startswith("# Found by compmode:\n#\n")
    assert name in Path(run.culprits[0].reproducer).read_text()
    assert ast.parse(script.comment(f"{name}\n{NAME}").encode()).body == []


@pytest.mark.parametrize("name", ["aten.random_.from", "lambda.class.default", "a b.c();d"])
def test_an_ops_name_is_only_looked_up(name):
    class Looked:
        def __init__(self, *path):
            self.path = path

        def __getattr__(self, part):
            return Looked(*self.path, part)

    assert ".".join(eval(script.torch_op(name), {"torch": Looked()}).path) == f"ops.{name}"
