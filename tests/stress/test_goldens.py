"""Goldens that misbehave."""

import collections
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import compmode
from tests.stress.harness import REPEATS, like_a_plain_run, reasons


def product(x, w):
    return x * w


def checked_by(golden, op=product):
    return compmode.operation(golden=golden, name="op")(op)


def chain(op, dtype=torch.float32):
    """The weight is read again and again, and the other input has a shadow."""
    x, w = torch.randn(4, 8).to(dtype), torch.randn(4, 8).to(dtype)
    return lambda: (op(op(x, w), w), op(x, w), x, w)


SPOILERS = {
    "in place": lambda x: x.zero_(),
    "data": lambda x: x.data.zero_(),
    "view": lambda x: x[0].zero_(),
    "out": lambda x: torch.neg(x, out=x),
    "foreach": lambda x: torch._foreach_zero_([x]),
    "numpy": lambda x: x.numpy().fill(0),
    "asarray": lambda x: np.asarray(x).fill(0),
    "dlpack": lambda x: torch.from_dlpack(x).zero_(),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "freed": lambda x: x.set_(),
    "resized": lambda x: x.resize_(100).zero_(),
    "transposed": lambda x: x.t_(),
    "shared": lambda x: x.share_memory_().zero_(),
    "requires grad": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("how", SPOILERS)
def test_a_golden_that_spoils_its_inputs(how, dtype):
    def golden(x, w):
        result = x * w
        SPOILERS[how](x), SPOILERS[how](w)
        return result

    run = like_a_plain_run(chain(checked_by(golden), dtype))
    assert (run.ok, run.checked) == (True, 3 * REPEATS), run.summary()


def test_a_golden_that_keeps_its_inputs_and_results_and_spoils_them_later():
    kept = []

    def golden(x, w):
        while len(kept) > 20:
            kept.pop(0).fill(7)
        result = x * w
        kept.extend((x.numpy(), w.numpy(), result.numpy()))
        return result

    op, w = checked_by(golden), torch.randn(8)
    with compmode.comparison_mode() as run:
        early = op(w, w)
        for _ in range(20):
            op(w, w)
        op(early, w)
    assert run.ok, run.summary()
    assert not any("drift" in line for line in run.summary().splitlines())


@pytest.mark.parametrize("wrong", [False, True])
def test_a_golden_that_reuses_one_buffer(wrong):
    buffer = torch.empty(4, 4, dtype=torch.float64)
    alias = buffer.numpy()
    op = checked_by(lambda x, w: torch.mm(x, w, out=buffer), lambda x, w: x @ w * (1.01 if wrong else 1))
    x, w = torch.randn(4, 4), torch.randn(4, 4)
    run = like_a_plain_run(lambda: (op(op(x, w), w), op(op(x, x), op(w, w))))
    assert run.culprit_count == (5 * REPEATS if wrong else 0)
    assert run.ok != wrong, run.summary()
    assert np.shares_memory(alias, buffer.numpy())


def test_a_golden_that_calls_wrapped_ops_and_modules():
    inner = compmode.operation(golden=torch.neg, name="inner")(torch.clone)
    on_device = torch.zeros(()).to("sim")
    op = checked_by(lambda x, w: torch.nn.Identity()(op(inner(x), w + on_device.cpu())))
    run = like_a_plain_run(chain(op))
    assert (run.ok, run.checked) == (True, 3 * REPEATS)


def test_a_golden_that_opens_a_run_of_its_own():
    def golden(x, w):
        with compmode.comparison_mode():
            return x * w

    assert like_a_plain_run(chain(checked_by(golden))).ok


def test_a_golden_that_waits_for_other_threads():
    with ThreadPoolExecutor(1) as pool:

        def golden(x, w):
            return torch.from_numpy(pool.submit(lambda: x.numpy() * w.numpy()).result(timeout=10))

        assert like_a_plain_run(chain(checked_by(golden))).ok


def too_big(x):
    return torch.empty(1 << 60, dtype=torch.uint8)


def recurse(x):
    return recurse(x)


TURNS = {
    "none": lambda y: None,
    "pair": lambda y: (y, y),
    "empty": lambda y: (),
    "text": lambda y: "y",
    "generator": lambda y: (row for row in y),
    "number": lambda y: 1.0,
    "flat": lambda y: y.flatten(),
    "broadcastable": lambda y: y[None],
    "sparse": lambda y: (y + 1).to_sparse(),
    "meta": lambda y: y.to("meta"),
    "booleans": lambda y: y > 0,
    "complex": lambda y: y + 1j,
    "objects": lambda y: np.array([object()]),
    "torch out of memory": too_big,
    "python out of memory": lambda y: bytearray(1 << 60),
    "endless": recurse,
}


@pytest.mark.parametrize("healthy_calls", [0, REPEATS])
@pytest.mark.parametrize("turn", TURNS)
def test_a_golden_that_goes_wrong_never_passes(turn, healthy_calls):
    is_healthy = True
    op = checked_by(lambda x, w: x * w if is_healthy else TURNS[turn](x * w))
    x, w = torch.randn(4, 8), torch.randn(4, 8)
    with compmode.comparison_mode() as run:
        for _ in range(healthy_calls):
            op(x, w)
        is_healthy = False
        results = [op(x, w) for _ in range(REPEATS)]
    assert all(torch.equal(result, x * w) for result in results)
    assert run.culprit_count + sum(record.count for record in run.unchecked) == REPEATS, run.summary()


DRAWS = {
    "torch": lambda: float(torch.rand(())),
    "numpy": lambda: np.random.randn(),
    "python": lambda: random.random(),
    "torch, seeded": lambda: torch.manual_seed(5) and 1,
    "numpy, seeded": lambda: np.random.seed(5) or 1,
    "python, seeded": lambda: random.seed(5) or 1,
}


@pytest.mark.parametrize("beside_a_thread", [False, True])
@pytest.mark.parametrize("source", DRAWS)
def test_a_golden_that_draws_leaves_the_generators_alone(source, beside_a_thread):
    op = checked_by(lambda x, w: x * w * DRAWS[source]())
    with ThreadPoolExecutor(1) as pool:
        if beside_a_thread:
            pool.submit(int).result()
        run = like_a_plain_run(chain(op))
    assert not run.mismatches
    assert "seeded" in source or "draws random numbers" in reasons(run)


def test_a_custom_op_that_draws_undeclared():
    @torch.library.custom_op("stress::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    noisy.register_kernel("sim")(lambda x: torch.rand_like(x) + x)
    run = like_a_plain_run(lambda: noisy(torch.ones(3, device="sim")))
    assert not run.mismatches
    assert "draws random numbers" in reasons(run)


STATEFUL = {
    "set": (lambda: set(range(1, 9)), set.pop),
    "deque": (lambda: collections.deque(range(1, 9)), collections.deque.pop),
    "numpy generator": (lambda: np.random.default_rng(0), np.random.Generator.random),
    "python generator": (lambda: random.Random(0), random.Random.random),
    "iterator": (lambda: iter(range(1, 9)), next),
}


@pytest.mark.parametrize("error", [1, 1.01])
@pytest.mark.parametrize("kind", STATEFUL)
def test_a_golden_does_not_use_up_an_argument(kind, error):
    make, take = STATEFUL[kind]
    op = checked_by(lambda x, source: x * take(source), lambda x, source: x * take(source) * error)

    def program():
        source = make()
        return op(op(torch.randn(8), source), source), take(source)

    run = like_a_plain_run(program)
    if kind == "iterator":
        assert (run.checked, "is an iterator" in reasons(run)) == (0, True)
    else:
        assert (run.checked, run.mismatch_count) == (2 * REPEATS, 0 if error == 1 else 2 * REPEATS)


def test_a_resource_of_the_users_that_a_golden_returns_stays_theirs():
    table = torch.randn(4, dtype=torch.float64)
    op = checked_by(lambda x: table, lambda x: table.float())
    with compmode.comparison_mode() as run:
        kept = [op(torch.ones(2)) for _ in range(REPEATS)]
        table.resize_(100).zero_()  # PyTorch cannot do that to a tensor that has a lazy copy
    assert (run.ok, len(kept)) == (True, REPEATS)


LEFT_ON = {
    "grad": lambda: torch.set_grad_enabled(True),
    "autocast": lambda: torch.set_autocast_enabled("cpu", True),
}


@pytest.mark.parametrize("switch", LEFT_ON)
def test_a_golden_that_leaves_a_switch_on(switch):
    program = chain(checked_by(lambda x, w: (x * w, LEFT_ON[switch]())[0]))
    with torch.no_grad():
        assert like_a_plain_run(program).ok


def test_a_golden_that_raised_for_the_screen_is_not_run_the_same_way_for_the_judge():
    seen = []

    def golden(x, w):
        seen.append(x.dtype)
        raise ValueError("a golden with state might not say so twice")

    x = torch.ones(4, dtype=torch.bfloat16)
    with compmode.comparison_mode() as run:
        checked_by(golden)(x, x)
    assert (seen[:2], len(run.unchecked)) == ([torch.float32, torch.bfloat16], 1)
