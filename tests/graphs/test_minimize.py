import copy
import itertools
import operator
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn

import compmode
from compmode import checkers, minimize
from tests import models
from tests.models import calls, scaling

X = torch.linspace(0.1, 1, 64).view(8, 8)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def dag(producers):
    """Node i is a function of the given earlier nodes; -1 is the input."""
    graph = fx.Graph()
    nodes = {-1: graph.placeholder("x")}
    for place, sources in enumerate(producers):
        target = torch.cos if len(sources) == 1 else operator.add
        nodes[place] = graph.create_node(
            "call_function", target, tuple(map(nodes.get, sources)), name=f"n{place}"
        )
    graph.output(tuple(node for node in nodes.values() if not node.users))
    return fx.GraphModule(nn.Module(), graph)


def chain(size):
    return dag([(place - 1,) for place in range(size)])


def fusing(*groups):
    """A backend that gets the last node of each group wrong when it sees the whole group."""

    def backend(graph, examples):
        present = {node.name for node in graph.graph.nodes if node.op != "placeholder"}
        wrong = {group[-1] for group in groups if set(group) <= present}
        return scaling(lambda node: node.name in wrong)(graph, examples)

    return backend


@pytest.mark.parametrize("places", [(), (0,), (2,), (4,), (0, 1), (3, 4), range(5)])
def test_block_edges(places):
    groups = [[f"n{place}" for place in places]] if places else []
    found = minimize(chain(5), [X], fusing(*groups), "block")
    assert (found.groups, found.ok) == (groups, not groups)


@settings(max_examples=8)
@given(st.data(), st.sampled_from(["auto", "block"]))
def test_sound_and_minimal_on_random_graphs(data, method):
    size = data.draw(st.integers(2, 7))
    sources = [data.draw(st.lists(st.integers(-1, i - 1), min_size=1, max_size=2)) for i in range(size)]
    places = sorted(data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=3)))
    found = minimize(dag(sources), [X], fusing([f"n{place}" for place in places]), method)
    expected = range(places[0], places[-1] + 1) if method == "block" else places
    assert found.groups == [[f"n{place}" for place in expected]]


@pytest.mark.parametrize("method", ["auto", "sequential", "accumulate", "binary"])
def test_two_faults(method):
    found = minimize(chain(6), [X], fusing(["n1"], ["n4"]), method)
    assert found.groups == [["n1"], ["n4"]]
    assert "1.05" in found.mismatches[0].diagnosis


def test_start_end_and_skip():
    backend = fusing(["n0"], ["n2"], ["n3"], ["n5"])
    found = minimize(chain(6), [X], backend, start="n1", end="n4", skip=["n2"])
    assert found.groups == [["n3"]]
    assert "3 left out" in str(found)


def test_looking_does_not_undo_a_fusion():
    def fuses(node):
        producer = node.args[0]
        return calls(node, "exp") and calls(producer, "sin") and len(producer.users) == 1

    def model(x):
        early = x.sin()
        other = (x.cos() + 1).sqrt()
        late = early.exp()
        return late * other

    assert minimize(model, [X], scaling(fuses)).groups == [["early", "late"]]


def test_a_fault_that_the_whole_graph_hides():
    found = minimize(lambda x: x.exp().clamp(max=0.5), [X], scaling(lambda node: calls(node, "exp")))
    assert found.groups == [["exp"]]


@pytest.mark.parametrize("method", ["auto", "sequential"])
def test_it_says_when_the_whole_graph_passes(method):
    backend = scaling(lambda node: calls(node, "exp"))
    hidden = minimize(fx.symbolic_trace(lambda x: x.exp().clamp(max=0.5)), [X], backend, method)
    assert hidden.passes_whole
    assert "all 2 nodes together pass" in str(hidden)
    assert not minimize(fx.symbolic_trace(lambda x: x.exp().sin()), [X], backend, method).passes_whole


@pytest.mark.parametrize("with_backward", [False, True])
def test_batch_norm_and_a_relu_in_place(with_backward):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    found = minimize(model, [torch.randn(4, 8)], "aot_eager", with_backward=with_backward)
    assert found.ok, str(found)


def test_a_subgraph_writes_only_the_inputs_that_the_whole_graph_writes():
    def model(x):
        y = x.exp()
        y[1:].neg_()
        x.mul_(y)
        return y.sin()

    found = minimize(fx.symbolic_trace(model), [X], "eager")
    for nodes, written in [(["neg_"], [False]), (["getitem", "neg_", "mul_"], [False, True])]:
        graph, inputs = found.subgraph(nodes)
        before = [x.clone() for x in inputs]
        graph(*inputs)
        assert [not torch.equal(*pair) for pair in zip(inputs, before, strict=True)] == written


def test_nodes_serve_for_their_names():
    graph, backend = chain(4), fusing(["n0"], ["n1"], ["n2"], ["n3"])
    nodes = list(graph.graph.nodes)[1:]
    found = minimize(graph, [X], backend, start=nodes[1], end=nodes[2], skip=nodes[1])
    assert found.groups == [["n2"]]
    assert torch.equal(found.subgraph([nodes[0]])[0](X)[0], X.cos())
    assert minimize(graph, [X], "eager", skip=None).ok
    with pytest.raises(compmode.ConfigError, match="got 3"):
        minimize(graph, [X], "eager", skip=3)


@pytest.mark.parametrize(
    ("checker", "text"),
    [
        (checkers.AllCloseValueChecker(rtol=0.01), "AllCloseValueChecker(rtol=0.01, atol=1e-08)"),
        (checkers.FullValueChecker(pcc=0.9), "FullValueChecker(pcc=0.9, "),
        ("ulp:2", "ULP(ulps=2.0)"),
        ("exact", "Exact()"),
    ],
)
def test_a_built_in_checker_is_saved(tmp_path, checker, text):
    (test,) = minimize(chain(1), [X], fusing(["n0"]), checker=checker).save(tmp_path, backend="eager")
    assert f"checker=checkers.{text}" in test.read_text()
    exec(test.read_text(), {"__name__": "__main__", "__file__": str(test)})


def test_a_checker_of_ones_own_is_not_saved_as_its_base(tmp_path):
    own = type("AllCloseValueChecker", (checkers.AllCloseValueChecker,), {})()
    with pytest.raises(compmode.ConfigError, match="your own"):
        minimize(chain(1), [X], fusing(["n0"]), checker=own).save(tmp_path, backend="eager")


@pytest.mark.parametrize("form", ["module", "exported", "traced", "graph"])
def test_forms_of_model(form):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.SiLU(inplace=True), nn.Linear(8, 2))
    before, x = copy.deepcopy(model.state_dict()), torch.randn(8, 8)
    traced = fx.symbolic_trace(model)
    given = (
        torch.export.export(model, (x,))
        if form == "exported"
        else {"traced": traced, "graph": traced.graph}.get(form, model)
    )
    backend = scaling(lambda node: "silu" in str(node.target) or node.target == "2")
    found = minimize(given, [x], backend)
    (name,) = {"module": ["input_3"], "exported": ["silu_"]}.get(form, ["_2"])
    assert (found.groups, found.crashes, found.unchecked) == ([[name]], [], {})
    assert name in [node.name for node in found.subgraph([name])[0].graph.nodes]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_graph_breaks_autocast_writes_and_dropout():
    def model(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            product = x @ weight
        filled = torch.empty(2, 8, 8)
        filled[0], filled[1] = product, nn.functional.dropout(x)
        torch._dynamo.graph_break()
        top, _ = filled.topk(3)
        return top.exp().view(x.size(0), -1)

    inputs = [X, torch.randn(8, 8)]
    assert minimize(model, inputs, models.decomposing).ok
    found = minimize(model, inputs, scaling(lambda node: calls(node, "matmul") or calls(node, "exp")))
    assert found.groups == [["product"], ["exp"]]
    assert found.mismatches[0].stats.dtype == "bfloat16"


def test_a_dropped_write():
    def model(x):
        y = x.exp()
        y[0] = 0
        return y.sin()

    def backend(graph, examples):
        for node in [node for node in graph.graph.nodes if node.target is operator.setitem]:
            graph.graph.erase_node(node)
        graph.recompile()
        return graph

    assert minimize(model, [X], backend).groups == [["setitem"]]


def test_a_write_that_goes_to_a_copy():
    def model(x):
        y = x.exp()
        return y.neg_() + y

    def backend(graph, examples):
        for node in graph.graph.find_nodes(op="call_method", target="neg_"):
            node.target = "neg"
        graph.recompile()
        return graph

    assert minimize(fx.symbolic_trace(model), [X], backend).groups == [["neg_"]]


def test_a_crash_is_reported_as_one():
    def backend(graph, examples):
        if any(node.name == "n1" and node.op != "placeholder" for node in graph.graph.nodes):
            raise NotImplementedError(f"no lowering, in a graph of {len(graph.graph.nodes)} nodes")
        return fusing(["n3"])(graph, examples)

    found = minimize(chain(5), [X], backend)
    assert (found.crashes, found.groups) == ([["n1"]], [["n3"]])
    assert "NotImplementedError: no lowering" in str(found)


def test_a_flaky_backend_is_reported_as_one():
    factors = itertools.cycle([1.05, 1.0])
    found = minimize(chain(5), [X], lambda *given: scaling(bool, next(factors))(*given))
    assert (found.groups, len(found.flaky), found.ok) == ([], 1, False)


def test_a_node_with_no_verdict_is_no_pass():
    def backend(graph, examples):
        draws = any(calls(node, "rand_like") for node in graph.graph.nodes)
        return lambda *args: (torch.rand(int(draws)), graph(*args))[1]

    found = minimize(lambda x: torch.rand_like(x).sin() + x, [X], backend)
    assert (found.groups, list(found.unchecked), found.ok) == ([], ["rand_like"], False)


def test_precision_and_backward():
    def in_half(graph, examples):
        return lambda *args: [y.float() for y in graph(*(x.half() for x in args))]

    assert minimize(chain(2), [X], in_half).groups == [["n0"], ["n1"]]
    assert minimize(chain(2), [X], in_half, precision="float16").ok
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
    assert minimize(model, [X], models.wrong_silu_backward).ok
    assert minimize(model, [X], models.wrong_silu_backward, with_backward=True).groups == [["input_2"]]


def test_it_is_exempt_from_the_guard():
    with compmode.comparison_mode(devices="cpu") as run:
        assert minimize(nn.SiLU(), [X], models.wrong_silu).groups == [["silu"]]
    assert not run.mismatches


def test_a_saved_group_fails_until_the_backend_is_fixed(tmp_path):
    def model(x):
        return nn.functional.silu(x.t()[1:, ::2]) + 1

    (test,) = minimize(model, [X], models.wrong_silu).save(tmp_path / "it's here")
    command = [sys.executable, "-m", "pytest", "-q", test.name]
    failed = subprocess.run(command, cwd=test.parent, capture_output=True, text=True)
    assert "wrong: silu" in failed.stdout
    assert "1 failed" in failed.stdout

    found = minimize(fx.symbolic_trace(nn.Sequential(nn.Linear(8, 3))), [X], scaling(bool))
    with pytest.raises(compmode.ConfigError, match="cannot be imported"):
        found.save(tmp_path)
    (fixed,) = found.save(tmp_path, backend="eager")
    exec(fixed.read_text(), {"__name__": "__main__", "__file__": str(fixed)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((chain(2), [X], "inductr"), "did you mean 'inductor'"),
        ((chain(2), [X], "eager", "bisect"), "unknown method"),
        ((chain(2), [X, X], "eager"), "do not fit the graph"),
        (("model.pt", [X], "eager"), "got a str"),
        ((lambda x: x, [X], "eager"), "no graph"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(compmode.ConfigError, match=message):
        minimize(*arguments)
