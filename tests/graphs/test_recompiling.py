import pytest
import torch
from torch import fx, nn

import compmode
from compmode import checked_backend, minimize
from tests.optional import needs_isolated_recompiles


@pytest.fixture(autouse=True)
def _fresh_dynamo_with_a_low_limit():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        yield


def doubling(graph, examples):
    return lambda *args: [y * 2 for y in graph(*args)]


def wrong_at_6(graph, examples):
    return doubling(graph, examples) if len(examples[0]) == 6 else graph


def sine(x):
    return x.sin()


def use_up_the_limit(function):
    for size in (7, 8, 9):
        torch.compile(function, backend="eager", dynamic=False)(torch.ones(size))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_shapes_past_the_limit_are_checked(fullgraph):
    compiled = torch.compile(sine, backend=checked_backend(wrong_at_6), dynamic=False, fullgraph=fullgraph)
    with compmode.comparison_mode() as run:
        for size in range(2, 7):
            compiled(torch.ones(size))
    assert (run.checked, len(run.culprits)) == (5, 1)
    assert torch._dynamo.config.recompile_limit == 2


@needs_isolated_recompiles
def test_outside_a_run_too_and_after_another_backend_reached_the_limit():
    use_up_the_limit(sine)
    compiled = torch.compile(sine, backend=checked_backend(wrong_at_6), dynamic=False)
    for size in range(2, 6):
        compiled(torch.ones(size))
    with pytest.raises(compmode.MismatchError):
        compiled(torch.ones(6))


def test_other_backends_keep_their_limit():
    checked_backend("eager")
    use_up_the_limit(sine)
    assert torch.equal(torch.compile(sine, backend=doubling)(torch.ones(2)), sine(torch.ones(2)))


@needs_isolated_recompiles
def test_a_limit_given_to_compile_and_a_crash_do_not_end_in_an_eager_run():
    def crashing(graph, examples):
        raise NotImplementedError("no lowering")

    compiled = torch.compile(sine, backend=checked_backend("eager"), dynamic=False, recompile_limit=1)
    compiled(torch.ones(2))
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        compiled(torch.ones(3))
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(RuntimeError, match="no lowering"):
        torch.compile(sine, backend=checked_backend(crashing))(torch.ones(2))


def test_twelve_runs_need_one_compile():
    graphs = []

    def counting(graph, examples):
        graphs.append(graph)
        return graph

    compiled = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=checked_backend(counting))
    for _ in range(12):
        with compmode.comparison_mode() as run:
            compiled(torch.ones(2, 4))
        assert (run.ok, run.checked) == (True, 1)
    assert len(graphs) == 1


@needs_isolated_recompiles
def test_minimize_leaves_the_callers_budget_and_shapes_alone():
    examples_seen = []

    def backend(graph, examples):
        examples_seen.append(examples)
        return graph

    for size in range(2, 6):
        assert minimize(sine, [torch.ones(size)], "eager").ok
    torch.compile(sine, backend=backend)(torch.ones(6))
    assert [len(examples) for examples in examples_seen] == [1]  # a dynamic size would be one more
    assert minimize(sine, [torch.ones(2)], "eager").ok
    torch.compile(sine, backend=backend)(torch.ones(6))
    assert len(examples_seen) == 1
    torch.compile(sine, backend=backend)(torch.ones(7))
    assert len(examples_seen) == 2


@needs_isolated_recompiles
def test_minimize_misses_no_part_that_the_caller_runs_eagerly():
    def model(x):
        y = x.exp()
        torch._dynamo.graph_break()
        return y.sin()

    use_up_the_limit(model)
    assert minimize(model, [torch.ones(2)], doubling).groups == [["y"], ["sin"]]


def test_minimize_compiles_under_any_stance():
    def through_dynamo(graph, examples):
        return torch.compile(graph, backend=doubling)

    with torch.compiler.set_stance("force_eager"):
        assert minimize(sine, [torch.ones(2)], doubling).groups == [["sin"]]
        assert minimize(fx.symbolic_trace(sine), [torch.ones(2)], through_dynamo).groups == [["sin"]]
